package initializer

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/crossplane/crossplane-runtime/v2/pkg/xpkg"
	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	"github.com/google/go-containerregistry/pkg/name"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/pkgstore"
)

// A Package is a Provider, Configuration or Function to install.
type Package struct{ Kind, Reference string }

// Object returns a new package object, named after its repository's path.
func (p Package) Object() (*unstructured.Unstructured, error) {
	ref, err := name.ParseReference(p.Reference, name.WithDefaultRegistry(pkgstore.DefaultRegistry))
	if err != nil {
		return nil, fmt.Errorf("invalid %s package: %w", p.Kind, err)
	}
	o := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"package": p.Reference}}}
	o.SetGroupVersionKind(pkgv1.SchemeGroupVersion.WithKind(p.Kind))
	o.SetName(xpkg.ToDNSLabel(ref.Context().RepositoryStr()))
	return o, nil
}

// installPackage points the package with the same repository, or else with the
// usual name, at the reference.
func (i *Initializer) installPackage(ctx context.Context, p Package) error {
	want, err := p.Object()
	if err != nil {
		return err
	}
	all := &unstructured.UnstructuredList{}
	all.SetGroupVersionKind(pkgv1.SchemeGroupVersion.WithKind(p.Kind + "List"))
	if err := i.Client.List(ctx, all); err != nil {
		return err
	}
	var sameRepository, sameName *unstructured.Unstructured
	for _, o := range all.Items {
		switch source, _, _ := unstructured.NestedString(o.Object, "spec", "package"); {
		case source == p.Reference:
			return nil
		case pkgstore.Repository(source) == pkgstore.Repository(p.Reference):
			sameRepository = &o
		case o.GetName() == want.GetName():
			sameName = &o
		}
	}
	existing := cmp.Or(sameRepository, sameName)
	if existing == nil {
		return i.Client.Create(ctx, want)
	}
	want.SetName(existing.GetName())
	return i.Client.Patch(ctx, want, client.Merge)
}

// PackageCertificate returns new data for a package's TLS Secret, or nil if
// what it holds is good, or is not core's to replace. ca is the data of the
// CA's Secret.
func PackageCertificate(ca, leaf map[string][]byte, dnsNames []string, usage x509.ExtKeyUsage) (map[string][]byte, error) {
	filled := len(leaf[keyCert])+len(leaf[keyKey])+len(leaf[keyCA]) > 0
	authority, err := parseAuthority(ca)
	switch {
	case filled && err != nil:
		return nil, nil // Until init makes a new CA, the old certificates still agree.
	case err != nil:
		return nil, fmt.Errorf("the root CA is unusable (core init makes a new one): %w", err)
	case filled && authority.outdated(leaf) == nil && (usage != x509.ExtKeyUsageServerAuth || !misnamed(leaf[keyCert], dnsNames)):
		return nil, nil
	}
	return authority.issue(dnsNames, usage)
}

// misnamed reports whether core issued a certificate for another Service.
func misnamed(certPEM []byte, dnsNames []string) bool {
	block, _ := pem.Decode(certPEM)
	if block == nil {
		return false
	}
	cert, err := x509.ParseCertificate(block.Bytes)
	return err == nil && issuedByCore(cert) && slices.ContainsFunc(dnsNames, func(n string) bool { return !slices.Contains(cert.DNSNames, n) })
}

// Migrate rewrites a CRD's objects in its storage version, and records that no
// other is in use. It needs only the clients and the log.
func (i *Initializer) Migrate(ctx context.Context, crd *extv1.CustomResourceDefinition) error {
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(200 * time.Millisecond) {
		if err := i.migrate(ctx, crd); !errors.Is(err, errNotYet) || time.Now().After(deadline) {
			return err
		}
	}
}
