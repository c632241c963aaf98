// Package apis collects every kind that Stillplane reads or writes as a Go type.
package apis

import (
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	xpv1alpha1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1alpha1"
	xpv1beta1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1beta1"
	xpv2 "github.com/crossplane/crossplane/apis/v2/apiextensions/v2"
	"github.com/crossplane/crossplane/apis/v2/ops"
	"github.com/crossplane/crossplane/apis/v2/pkg"
	"github.com/crossplane/crossplane/apis/v2/protection"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
	"github.com/stillplane/stillplane/apis/apiextensions/v1alpha1"
)

//go:generate go tool controller-gen object paths=./...

// NewScheme returns a scheme with Kubernetes' built-in kinds, CRDs and
// Crossplane's kinds. Composition and CompositionRevision are our own types.
func NewScheme() *runtime.Scheme {
	s := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(
		clientgoscheme.AddToScheme,
		extv1.AddToScheme,
		addV1,
		v1alpha1.AddToScheme,
		xpv1alpha1.AddToScheme,
		xpv1beta1.AddToScheme,
		xpv2.AddToScheme,
		ops.AddToScheme,
		pkg.AddToScheme,
		protection.AddToScheme,
	)
	// Registration can fail only through a mistake in the list above.
	utilruntime.Must(builder.AddToScheme(s))
	return s
}

// addV1 stands in for xpv1.AddToScheme, which would also claim the two
// Composition kinds.
func addV1(s *runtime.Scheme) error {
	s.AddKnownTypes(xpv1.SchemeGroupVersion,
		&xpv1.CompositeResourceDefinition{}, &xpv1.CompositeResourceDefinitionList{},
		&v1.Composition{}, &v1.CompositionList{},
		&v1.CompositionRevision{}, &v1.CompositionRevisionList{},
	)
	metav1.AddToGroupVersion(s, xpv1.SchemeGroupVersion)
	return nil
}
