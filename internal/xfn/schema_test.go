package xfn

import (
	"encoding/json"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

const document = `{"components": {"schemas": {
	"Null": null,
	"Part": {"type": "string"},
	"Tree": {"type": "object", "properties": {"child": {"$ref": "#/components/schemas/Tree"}}},
	"Widget": {
		"x-kubernetes-group-version-kind": [{"group": "example.org", "version": "v1", "kind": "Widget"}],
		"properties": {
			"direct": {"$ref": "#/components/schemas/Part"},
			"wrapped": {"allOf": [{"$ref": "#/components/schemas/Part"}]},
			"list": {"type": "array", "items": {"$ref": "#/components/schemas/Part"}},
			"tree": {"$ref": "#/components/schemas/Tree"}}},
	"Broken": {
		"x-kubernetes-group-version-kind": [{"group": "example.org", "version": "v1", "kind": "Broken"}],
		"properties": {"part": {"$ref": "#/components/schemas/Missing"}}}}}}`

func TestInlineSchema(t *testing.T) {
	gv := schema.GroupVersion{Group: "example.org", Version: "v1"}
	s, err := InlineSchema([]byte(document), gv.WithKind("Widget"))
	if err != nil {
		t.Fatal(err)
	}
	const want = `{"direct":{"type":"string"},"list":{"items":{"type":"string"},"type":"array"},` +
		`"tree":{"properties":{"child":{"type":"object"}},"type":"object"},"wrapped":{"type":"string"}}`
	if got, _ := json.Marshal(s.AsMap()["properties"]); string(got) != want {
		t.Errorf("got %s, want %s", got, want)
	}

	for _, gvk := range []schema.GroupVersionKind{gv.WithKind("Other"), {Group: gv.Group, Version: "v2", Kind: "Widget"}} {
		if s, err := InlineSchema([]byte(document), gvk); s != nil || err != nil {
			t.Errorf("%s: got %v and error %v, want neither", gvk, s, err)
		}
	}
	_, err = InlineSchema([]byte(document), gv.WithKind("Broken"))
	wantError(t, err, "cannot inline the schema of Broken")
	_, err = InlineSchema([]byte("<html>"), gv.WithKind("Widget"))
	wantError(t, err, "cannot parse")
}
