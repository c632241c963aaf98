package e2e

import (
	"context"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	h "github.com/stillplane/stillplane/test/harness"
)

// A function's Service is headless: its name resolves to its replicas. Here they
// are 127.0.0.1 and 127.0.0.2, behind the test's own DNS server.
func TestCallsLeaveAStalledReplica(t *testing.T) {
	w := parallel(t)
	fn := w.NewFunction("fn", w.one)
	fn.Serve(anyPort)
	var stalled atomic.Bool
	first := listen(t, anyPort)
	_, port, err := net.SplitHostPort(first.Addr().String())
	w.Must(err)
	go relay(t.Context(), first, fn.Address, &stalled)
	go relay(t.Context(), listen(t, "127.0.0.2:"+port), fn.Address, new(atomic.Bool))

	var replicas atomic.Int32
	replicas.Store(1)
	fn.Register("dns://" + serveDNS(t, &replicas) + "/" + h.FunctionHost + ":" + port)
	w.Composition("main", w.xrs, fn.Step("render"))
	w.start("app", "spec: {value: old}")
	w.Settle()

	stalled.Store(true)
	replicas.Store(2)
	w.xrs.Patch("app", "spec: {value: new}")
	w.widgets.Await("app-w", value("new"))

	// Round robin would send every other one of these to the stalled replica.
	w.xrs.CreateMany("later", 4, "spec: {}")
	w.xrs.AwaitAll(5, h.Synced)
}

func listen(t *testing.T, address string) net.Listener {
	t.Helper()
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", address)
	if err != nil {
		t.Skipf("this system's loopback does not have %s: %v", address, err)
	}
	context.AfterFunc(t.Context(), func() { _ = l.Close() })
	return l
}

// relay forwards connections. Once stalled it keeps them open and passes
// nothing, like a frozen process.
func relay(ctx context.Context, l net.Listener, to string, stalled *atomic.Bool) {
	for {
		in, err := l.Accept()
		if err != nil {
			return
		}
		context.AfterFunc(ctx, func() { _ = in.Close() })
		out, err := new(net.Dialer).DialContext(ctx, "tcp", to)
		if err != nil {
			return
		}
		context.AfterFunc(ctx, func() { _ = out.Close() })
		go func() { _, _ = io.Copy(valve{out, stalled}, in) }()
		go func() { _, _ = io.Copy(valve{in, stalled}, out) }()
	}
}

type valve struct {
	to     io.Writer
	closed *atomic.Bool
}

func (v valve) Write(p []byte) (int, error) {
	if v.closed.Load() {
		return len(p), nil
	}
	return v.to.Write(p)
}

// serveDNS answers each address query with 127.0.0.1 to 127.0.0.<replicas>.
func serveDNS(t *testing.T, replicas *atomic.Int32) (address string) {
	t.Helper()
	conn, err := new(net.ListenConfig).ListenPacket(t.Context(), "udp", anyPort)
	if err != nil {
		t.Fatal(err)
	}
	context.AfterFunc(t.Context(), func() { _ = conn.Close() })
	go func() {
		buf := make([]byte, 1500)
		for {
			n, from, err := conn.ReadFrom(buf)
			if err != nil {
				return
			}
			var m dnsmessage.Message
			if m.Unpack(buf[:n]) != nil || len(m.Questions) != 1 {
				continue
			}
			m.Response, m.Authoritative, m.Additionals = true, true, nil
			for i := byte(1); m.Questions[0].Type == dnsmessage.TypeA && int32(i) <= replicas.Load(); i++ {
				m.Answers = append(m.Answers, dnsmessage.Resource{
					Header: dnsmessage.ResourceHeader{Name: m.Questions[0].Name, Class: dnsmessage.ClassINET},
					Body:   &dnsmessage.AResource{A: [4]byte{127, 0, 0, i}},
				})
			}
			if answer, err := m.Pack(); err == nil {
				_, _ = conn.WriteTo(answer, from) // The resolver asks again.
			}
		}
	}()
	return conn.LocalAddr().String()
}
