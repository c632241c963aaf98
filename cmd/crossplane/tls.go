package main

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
)

// clientTLS returns a configuration for mutual TLS that reads dir at every
// handshake, so that renewed certificates need no restart.
func clientTLS(dir string) (*tls.Config, error) {
	if dir == "" {
		return nil, errors.New("no directory is named")
	}
	certificate := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))
		return &pair, err
	}
	caFile := filepath.Join(dir, "ca.crt")
	if _, err := certificate(nil); err != nil {
		return nil, err
	}
	if _, err := loadRoots(caFile); err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:           tls.VersionTLS12,
		GetClientCertificate: certificate,
		// RootCAs cannot change once in use, so verifyServer does its work.
		InsecureSkipVerify: true,
		VerifyConnection:   func(s tls.ConnectionState) error { return verifyServer(s, caFile) },
	}, nil
}

func verifyServer(s tls.ConnectionState, caFile string) error {
	roots, err := loadRoots(caFile)
	if err != nil {
		return err
	}
	leaf, intermediates := s.PeerCertificates[0], x509.NewCertPool()
	for _, c := range s.PeerCertificates[1:] {
		intermediates.AddCert(c)
	}
	// When an IP address was dialled, crypto/tls does not say which. Core issues
	// no certificate for one, so at least no function can pose as that server.
	if s.ServerName == "" && len(leaf.IPAddresses) == 0 {
		return fmt.Errorf("the server was called by IP address, but its certificate is for %q", leaf.DNSNames)
	}
	_, err = leaf.Verify(x509.VerifyOptions{DNSName: s.ServerName, Roots: roots, Intermediates: intermediates})
	return err
}

func loadRoots(file string) (*x509.CertPool, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("%s holds no PEM certificate", file)
	}
	return roots, nil
}
