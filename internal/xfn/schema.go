package xfn

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/cel/openapi/resolver"
	"k8s.io/kube-openapi/pkg/validation/spec"
)

// InlineSchema returns a kind's schema from an OpenAPI v3 document, with its
// references inlined, or nil if the document does not describe the kind.
func InlineSchema(document []byte, gvk schema.GroupVersionKind) (*structpb.Struct, error) {
	var doc struct {
		Components struct {
			Schemas map[string]*spec.Schema `json:"schemas"`
		} `json:"components"`
	}
	if err := json.Unmarshal(document, &doc); err != nil {
		return nil, fmt.Errorf("cannot parse the OpenAPI document: %w", err)
	}
	schemas := doc.Components.Schemas
	for name, s := range schemas {
		var kinds []schema.GroupVersionKind
		if s == nil || s.Extensions.GetObject("x-kubernetes-group-version-kind", &kinds) != nil || !slices.Contains(kinds, gvk) {
			continue
		}
		inlined, err := resolver.PopulateRefs(func(ref string) (*spec.Schema, bool) {
			s := schemas[strings.TrimPrefix(ref, "#/components/schemas/")]
			return s, s != nil
		}, name)
		if err != nil {
			return nil, fmt.Errorf("cannot inline the schema of %s: %w", gvk.Kind, err)
		}
		encoded, err := json.Marshal(inlined)
		if err != nil {
			return nil, fmt.Errorf("cannot encode the schema of %s: %w", gvk.Kind, err)
		}
		out := &structpb.Struct{}
		return out, out.UnmarshalJSON(encoded)
	}
	return nil, nil
}
