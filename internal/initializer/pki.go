package initializer

import (
	"bytes"
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	keyCert = corev1.TLSCertKey
	keyKey  = corev1.TLSPrivateKeyKey
	keyCA   = "ca.crt"

	keyBits     = 2048
	lifeInYears = 10
	// renewBefore is long because renewal needs a pod to start.
	renewBefore = 365 * 24 * time.Hour
)

// subject is that of every certificate that Crossplane or we issue.
func subject() pkix.Name {
	earth := []string{"Earth"}
	return pkix.Name{CommonName: "Crossplane", Organization: []string{"Crossplane"}, Country: earth, Province: earth, Locality: earth}
}

// issuedByCore tells a certificate that we may replace from a user's own.
func issuedByCore(cert *x509.Certificate) bool {
	return cert.Subject.String() == subject().String()
}

func expiring(cert *x509.Certificate) bool {
	return time.Until(cert.NotAfter) < renewBefore
}

// An authority is the root CA.
type authority struct {
	cert    *x509.Certificate
	certPEM []byte
	key     crypto.Signer
}

func parseAuthority(data map[string][]byte) (*authority, error) {
	pair, err := tls.X509KeyPair(data[keyCert], data[keyKey])
	if err != nil {
		return nil, err
	}
	key, ok := pair.PrivateKey.(crypto.Signer)
	if !ok || !pair.Leaf.IsCA {
		return nil, errors.New("its certificate is not a CA's")
	}
	return &authority{cert: pair.Leaf, certPEM: data[keyCert], key: key}, nil
}

// selfSign returns a new CA certificate for key.
func selfSign(key crypto.Signer) ([]byte, error) {
	t := template([]string{"crossplane-root-ca"})
	t.IsCA, t.KeyUsage = true, x509.KeyUsageCertSign|x509.KeyUsageCRLSign
	return sign(t, t, key.Public(), key)
}

// issue returns the data of a leaf's Secret.
func (a *authority) issue(dnsNames []string, usage x509.ExtKeyUsage) (map[string][]byte, error) {
	key, keyPEM, err := newKey()
	if err != nil {
		return nil, err
	}
	t := template(nil)
	for _, name := range dnsNames {
		if ip := net.ParseIP(name); ip != nil {
			t.IPAddresses = append(t.IPAddresses, ip)
		} else {
			t.DNSNames = append(t.DNSNames, name)
		}
	}
	t.KeyUsage = x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment
	t.ExtKeyUsage = []x509.ExtKeyUsage{usage}
	// The subject equals the issuer, so without key IDs OpenSSL would take the
	// certificate for self-signed.
	id := sha256.Sum256(key.N.Bytes())
	t.SubjectKeyId, t.AuthorityKeyId = id[:20], a.cert.SubjectKeyId
	cert, err := sign(t, a.cert, key.Public(), a.key)
	return map[string][]byte{keyCert: cert, keyKey: keyPEM, keyCA: a.certPEM}, err
}

// outdated returns the certificate in a leaf's Secret if core issued it and it
// is expiring or belongs to an earlier CA, and otherwise nil.
func (a *authority) outdated(data map[string][]byte) *x509.Certificate {
	block, _ := pem.Decode(data[keyCert])
	if block == nil {
		return nil
	}
	cert, err := x509.ParseCertificate(block.Bytes)
	if err != nil || !issuedByCore(cert) {
		return nil
	}
	if expiring(cert) || cert.CheckSignatureFrom(a.cert) != nil || !bytes.Contains(data[keyCA], bytes.TrimSpace(a.certPEM)) {
		return cert
	}
	return nil
}

func template(dnsNames []string) *x509.Certificate {
	now := time.Now()
	return &x509.Certificate{
		Subject:               subject(),
		DNSNames:              dnsNames,
		NotBefore:             now.Add(-time.Hour), // Nodes' clocks differ.
		NotAfter:              now.AddDate(lifeInYears, 0, 0),
		BasicConstraintsValid: true,
	}
}

func newKey() (*rsa.PrivateKey, []byte, error) {
	key, err := rsa.GenerateKey(rand.Reader, keyBits)
	if err != nil {
		return nil, nil, fmt.Errorf("cannot generate a key: %w", err)
	}
	// Crossplane reads only PKCS #1.
	return key, pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}), nil
}

func sign(cert, issuer *x509.Certificate, key crypto.PublicKey, issuerKey crypto.Signer) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, cert, issuer, key, issuerKey)
	if err != nil {
		return nil, fmt.Errorf("cannot sign a certificate: %w", err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}
