package initializer

import (
	"context"
	"crypto"
	"crypto/x509"
	"fmt"
	"maps"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// A Certificate names a Secret and what the certificate in it is valid for.
type Certificate struct {
	Secret   string
	DNSNames []string
}

func (i *Initializer) issueCertificates(ctx context.Context) error {
	if i.CASecret == "" {
		i.Log.Info("Issuing no certificates, as no CA Secret is named")
		return nil
	}
	ca, err := i.ensureAuthority(ctx)
	if err != nil {
		return err
	}
	if err := i.ensureLeaf(ctx, ca, i.ServerCert, x509.ExtKeyUsageServerAuth); err != nil {
		return err
	}
	return i.ensureLeaf(ctx, ca, i.ClientCert, x509.ExtKeyUsageClientAuth)
}

func (i *Initializer) ensureAuthority(ctx context.Context) (*authority, error) {
	secret, err := i.secret(ctx, i.CASecret)
	if err != nil {
		return nil, err
	}
	if len(secret.Data[keyCert]) == 0 || len(secret.Data[keyKey]) == 0 {
		key, keyPEM, err := newKey()
		if err != nil {
			return nil, err
		}
		secret.Data[keyKey] = keyPEM
		return i.certifyAuthority(ctx, secret, key)
	}
	ca, err := parseAuthority(secret.Data)
	if err != nil {
		return nil, fmt.Errorf("cannot use the CA in Secret %q (empty it to have a new one made): %w", secret.Name, err)
	}
	if issuedByCore(ca.cert) && expiring(ca.cert) {
		// Keeping the key keeps valid every certificate that it signed.
		return i.certifyAuthority(ctx, secret, ca.key)
	}
	return ca, nil
}

func (i *Initializer) certifyAuthority(ctx context.Context, secret *corev1.Secret, key crypto.Signer) (*authority, error) {
	cert, err := selfSign(key)
	if err != nil {
		return nil, err
	}
	if err := i.store(ctx, secret, map[string][]byte{keyCert: cert}); err != nil {
		return nil, err
	}
	return parseAuthority(secret.Data)
}

func (i *Initializer) ensureLeaf(ctx context.Context, ca *authority, c Certificate, usage x509.ExtKeyUsage) error {
	if c.Secret == "" {
		return nil
	}
	secret, err := i.secret(ctx, c.Secret)
	if err != nil {
		return err
	}
	filled := len(secret.Data[keyCert])+len(secret.Data[keyKey])+len(secret.Data[keyCA]) > 0
	if filled && ca.outdated(secret.Data) == nil {
		return nil
	}
	data, err := ca.issue(c.DNSNames, usage)
	if err != nil {
		return err
	}
	return i.store(ctx, secret, data)
}

// renewFunctionCertificates keeps functions in the same CA as core's client
// certificate, without which neither would accept the other.
func (i *Initializer) renewFunctionCertificates(ctx context.Context) error {
	if i.CASecret == "" {
		return nil
	}
	ca, err := i.ensureAuthority(ctx)
	if err != nil {
		return err
	}
	revisions := &pkgv1.FunctionRevisionList{}
	if err := i.Client.List(ctx, revisions); err != nil {
		return fmt.Errorf("cannot list FunctionRevisions: %w", err)
	}
	for _, rev := range revisions.Items {
		name := ptr.Deref(rev.Spec.TLSServerSecretName, "")
		if name == "" {
			continue
		}
		secret, err := i.secret(ctx, name)
		if err != nil {
			return err
		}
		old := ca.outdated(secret.Data)
		if old == nil {
			continue
		}
		if err := i.ensureLeaf(ctx, ca, Certificate{Secret: name, DNSNames: old.DNSNames}, x509.ExtKeyUsageServerAuth); err != nil {
			return err
		}
	}
	return nil
}

// secret returns the named Secret, or an empty one for store to create.
func (i *Initializer) secret(ctx context.Context, name string) (*corev1.Secret, error) {
	s := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: i.Namespace, Name: name}}
	if err := i.Client.Get(ctx, client.ObjectKeyFromObject(s), s); client.IgnoreNotFound(err) != nil {
		return nil, fmt.Errorf("cannot get Secret %q: %w", name, err)
	}
	if s.Data == nil {
		s.Data = map[string][]byte{}
	}
	return s, nil
}

// store fails if another pod wrote the Secret first, and the retry then builds
// on that pod's certificates.
func (i *Initializer) store(ctx context.Context, s *corev1.Secret, data map[string][]byte) (err error) {
	maps.Copy(s.Data, data)
	if s.ResourceVersion == "" {
		err = i.Client.Create(ctx, s)
	} else {
		err = i.Client.Update(ctx, s)
	}
	if err != nil {
		return fmt.Errorf("cannot write Secret %q: %w", s.Name, err)
	}
	i.Log.Info("Issued a certificate", "secret", s.Name)
	return nil
}
