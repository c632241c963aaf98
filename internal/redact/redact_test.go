package redact

import (
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

func known() *Secrets {
	object := func(kind, field string, values map[string]any) *unstructured.Unstructured {
		return &unstructured.Unstructured{Object: map[string]any{"apiVersion": "v1", "kind": kind, field: values}}
	}
	s := &Secrets{}
	s.Add(nil,
		object("Secret", "data", map[string]any{"quoted": "cGE8cyJzd29yZA==", "port": "ODA=", "empty": ""}),
		object("Secret", "stringData", map[string]any{"line": "hunter2\n", "longer": "hunter2-and-more"}),
		object("ConfigMap", "data", map[string]any{"plain": "not-a-secret"}))
	s.AddValue("abcdef")
	s.AddValue("cdefgh")
	return s
}

func TestRedact(t *testing.T) {
	for message, want := range map[string]string{
		`pa<s"sword, "pa<s\"sword", "pa\u003cs\"sword"`: `[redacted], "[redacted]", "[redacted]"`,

		"cGE8cyJzd29yZA== on port 80": "[redacted] on port 80",
		"hunter2, hunter2-and-more":   "[redacted], [redacted]",
		"abcdefgh":                    "[redacted]gh",
		"not-a-secret":                "not-a-secret",
	} {
		if got := known().Redact(message); got != want {
			t.Errorf("%s: got %s, want %s", message, got, want)
		}
	}
}

func TestIn(t *testing.T) {
	for text, want := range map[string]bool{"80": true, "port 80": false, "user:hunter2@host": true, "": false} {
		if got := known().In(text); got != want {
			t.Errorf("%q: got %t, want %t", text, got, want)
		}
	}
}
