package devplane

import (
	"fmt"
	"net"
	"strings"
)

// Loopback is the only address that a plane listens on.
const Loopback = "127.0.0.1"

// FreePorts returns n distinct loopback ports that were free a moment ago.
func FreePorts(n int) ([]string, error) {
	ports := make([]string, n)
	for i := range ports {
		l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.ParseIP(Loopback)})
		if err != nil {
			return nil, fmt.Errorf("cannot find a free port: %w", err)
		}
		defer l.Close() //nolint:errcheck // Held until return so that the ports differ.
		if _, ports[i], err = net.SplitHostPort(l.Addr().String()); err != nil {
			return nil, fmt.Errorf("cannot find a free port: %w", err)
		}
	}
	return ports, nil
}

// retryTakenPort covers the gap between FreePorts and a server's own bind, in
// which another process may take the port.
func retryTakenPort(start func() error) error {
	var err error
	for range 3 {
		if err = start(); err == nil || !strings.Contains(err.Error(), "address already in use") {
			break
		}
	}
	return err
}
