// Package xcrd derives the CRDs of a composite resource and of its claim from their XRD.
package xcrd

import (
	"fmt"
	"slices"

	"github.com/crossplane/crossplane-runtime/v2/pkg/xcrd"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/runtime"
)

// ForComposite returns the CRD that an XRD defines, with the API server's defaults.
func ForComposite(xrd *xpv1.CompositeResourceDefinition) (*extv1.CustomResourceDefinition, error) {
	crd, err := render(xrd, xcrd.ForCompositeResource)
	if err != nil {
		return nil, err
	}
	for i := range crd.Spec.Versions {
		v := &crd.Spec.Versions[i]
		status := v.Schema.OpenAPIV3Schema.Properties["status"].Properties
		// Without this field the API server prunes the record of a reconcile request.
		status["lastHandledReconcileAt"] = extv1.JSONSchemaProps{Type: "string"}
		if scope := xrd.Spec.Scope; scope != nil && *scope != xpv1.CompositeResourceScopeLegacyCluster {
			status["crossplane"] = withDeletionPolicy(status["crossplane"])
		}
		// It goes before AGE, and only with -o wide, so that no script's columns move.
		v.AdditionalPrinterColumns = slices.Insert(v.AdditionalPrinterColumns, len(v.AdditionalPrinterColumns)-1, extv1.CustomResourceColumnDefinition{
			Name: "RESPONSIVE", Type: "string", JSONPath: ".status.conditions[?(@.type=='Responsive')].status", Priority: 1,
		})
	}
	return crd, nil
}

// withDeletionPolicy adds to what the XRD has under status.crossplane, so that
// nothing stored there is pruned. A map or a scalar has no room for the field.
func withDeletionPolicy(own extv1.JSONSchemaProps) extv1.JSONSchemaProps {
	if own.Type != "" && own.Type != "object" || own.AdditionalProperties != nil {
		return own
	}
	if own.Type = "object"; own.Properties == nil {
		own.Properties = map[string]extv1.JSONSchemaProps{}
	}
	own.Properties["deletionPolicy"] = extv1.JSONSchemaProps{
		Type: "string", Description: "How Crossplane will delete this composite resource.",
		Enum: []extv1.JSON{{Raw: []byte(`"Background"`)}, {Raw: []byte(`"Foreground"`)}, {Raw: []byte(`"Pipeline"`)}},
	}
	return own
}

// ForClaim returns the CRD of the claim that an XRD offers, with the API server's defaults.
func ForClaim(xrd *xpv1.CompositeResourceDefinition) (*extv1.CustomResourceDefinition, error) {
	return render(xrd, xcrd.ForCompositeResourceClaim)
}

// ClaimName returns the name of that CRD, which is empty if there is no claim.
func ClaimName(xrd *xpv1.CompositeResourceDefinition) string {
	if !xrd.OffersClaim() {
		return ""
	}
	return xrd.Spec.ClaimNames.Plural + "." + xrd.Spec.Group
}

func render(xrd *xpv1.CompositeResourceDefinition, generate func(*xpv1.CompositeResourceDefinition) (*extv1.CustomResourceDefinition, error)) (*extv1.CustomResourceDefinition, error) {
	referenceable := 0
	for _, v := range xrd.Spec.Versions {
		if v.Schema == nil || len(v.Schema.OpenAPIV3Schema.Raw) == 0 {
			return nil, fmt.Errorf("version %q has no schema; set its schema.openAPIV3Schema", v.Name)
		}
		if v.Referenceable && !v.Served {
			return nil, fmt.Errorf("version %q is referenceable but not served; set its served to true", v.Name)
		}
		if v.Referenceable {
			referenceable++
		}
	}
	if referenceable != 1 {
		return nil, fmt.Errorf("%d versions are referenceable; set referenceable to true on exactly one", referenceable)
	}

	// The library writes to the maps and slices of the XRD that it is given.
	crd, err := generate(xrd.DeepCopy())
	if err != nil {
		return nil, fmt.Errorf("invalid schema or names: %w", err)
	}
	crd.SetGroupVersionKind(extv1.SchemeGroupVersion.WithKind("CustomResourceDefinition"))
	extv1.SetDefaults_CustomResourceDefinitionSpec(&crd.Spec)
	return crd, nil
}

// Same reports whether replacing the live CRD with the wanted one would change nothing.
func Same(live, want *extv1.CustomResourceDefinition) (bool, error) {
	// Defaults and enums are raw JSON, which only compares well once decoded.
	a, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&live.Spec)
	if err != nil {
		return false, fmt.Errorf("cannot convert the existing CRD: %w", err)
	}
	b, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&want.Spec)
	if err != nil {
		return false, fmt.Errorf("cannot convert the generated CRD: %w", err)
	}
	eq := equality.Semantic.DeepEqual
	return eq(a, b) && eq(live.Labels, want.Labels) && eq(live.Annotations, want.Annotations) && eq(live.OwnerReferences, want.OwnerReferences), nil
}
