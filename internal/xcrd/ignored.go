package xcrd

import (
	"encoding/json"
	"fmt"
	"slices"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"
)

// Ignored names what an XRD sets to no effect, given the CRD of its XRs.
func Ignored(xrd *xpv1.CompositeResourceDefinition, crd *extv1.CustomResourceDefinition) []string {
	var ignored []string
	spec := xrd.Spec
	if s := spec.DefaultCompositionRevisionSelector; s != nil && len(s.MatchExpressions) > 0 {
		ignored = append(ignored, "spec.defaultCompositionRevisionSelector.matchExpressions (an XR selects by matchLabels alone)")
	}
	if !xrd.OffersClaim() && ptr.Deref(spec.DefaultCompositeDeletePolicy, "") == corev2.CompositeDeleteForeground {
		ignored = append(ignored, "spec.defaultCompositeDeletePolicy (it is for claims; see a Composition's deletionPolicy)")
	}
	if spec.EnforcedCompositionRef != nil && spec.DefaultCompositionRef != nil && spec.EnforcedCompositionRef.Name != spec.DefaultCompositionRef.Name {
		ignored = append(ignored, "spec.defaultCompositionRef (enforcedCompositionRef overrules it)")
	}
	for _, v := range spec.Versions {
		i := slices.IndexFunc(crd.Spec.Versions, func(c extv1.CustomResourceDefinitionVersion) bool { return c.Name == v.Name })
		if i < 0 || v.Schema == nil || crd.Spec.Versions[i].Schema == nil {
			continue
		}
		var written map[string]any
		rendered, err := runtime.DefaultUnstructuredConverter.ToUnstructured(crd.Spec.Versions[i].Schema.OpenAPIV3Schema)
		if err != nil || json.Unmarshal(v.Schema.OpenAPIV3Schema.Raw, &written) != nil {
			continue // Rendering the CRD has reported that.
		}
		for _, path := range slices.Sorted(slices.Values(dropped(written, rendered, ""))) {
			ignored = append(ignored, fmt.Sprintf("%s in the schema of %s", path, v.Name))
		}
	}
	return ignored
}

// dropped returns the keywords of a schema that its rendering lacks. Those that
// only describe, or that say nothing, do not count.
func dropped(written, rendered map[string]any, at string) (paths []string) {
	for key, want := range written {
		have, kept := rendered[key]
		switch want := want.(type) {
		case map[string]any:
			if have, ok := have.(map[string]any); ok {
				paths = append(paths, dropped(want, have, at+key+".")...)
				continue
			}
			kept = kept || len(want) == 0 && key != "default"
		case []any:
			have, _ := have.([]any)
			kept = len(want) == 0 || kept && (key != "required" || !slices.ContainsFunc(want, func(name any) bool { return !slices.Contains(have, name) }))
		case string:
			kept = kept || want == "" || key == "description" || key == "title"
		case bool:
			kept = kept || !want
		case nil:
			kept = true
		}
		if !kept && key != "example" && key != "externalDocs" {
			paths = append(paths, at+key)
		}
	}
	return paths
}
