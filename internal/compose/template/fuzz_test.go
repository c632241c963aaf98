package template

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// FuzzPatch checks that any patch, on any source and target, repeats its answer,
// changes and shares nothing that it was given, and keeps values out of errors.
func FuzzPatch(f *testing.F) {
	seed := func(patch string, source, target map[string]any) {
		var args []string
		for _, v := range []any{fromYAML[any](f, "{"+patch+"}"), source, target} {
			data, err := json.Marshal(v)
			if err != nil {
				f.Fatal(err)
			}
			args = append(args, string(data))
		}
		f.Add(args[0], args[1], args[2])
	}
	for _, tc := range patchCases {
		seed(tc.patch, object(f, tc.source).Object, object(f, tc.target).Object)
	}
	for _, tc := range transformCases {
		seed("fromFieldPath: a, transforms: ["+tc.transform+"]", mapping{"a": tc.in}, object(f, "").Object)
	}

	f.Fuzz(func(t *testing.T, patchJSON, sourceJSON, targetJSON string) {
		var p v1.Patch
		source, target := &unstructured.Unstructured{}, &unstructured.Unstructured{}
		if json.Unmarshal([]byte(patchJSON), &p) != nil || json.Unmarshal([]byte(sourceJSON), &source.Object) != nil || target.UnmarshalJSON([]byte(targetJSON)) != nil {
			t.Skip()
		}
		spec := &v1.LegacySpec{Resources: []v1.ComposedTemplate{{Patches: []v1.Patch{p}}}}
		spec.Resources[0].Base.Raw = []byte(targetJSON)
		templates, err := Load(spec)
		failed(t, err, "")
		template := templates[0]

		const marker = "§marked§"
		mark(source.Object, marker, false)
		sourceBefore, targetBefore := source.DeepCopy(), target.DeepCopy()
		for _, step := range []func() (*unstructured.Unstructured, error){
			func() (*unstructured.Unstructured, error) { return template.Render(source, types.NamespacedName{}) },
			func() (*unstructured.Unstructured, error) { return template.PatchComposite(target, source) },
			func() (*unstructured.Unstructured, error) { return template.MergeLive(target, source) },
		} {
			first, firstErr := step()
			if firstErr != nil && strings.Contains(firstErr.Error(), marker) && !strings.Contains(patchJSON+targetJSON, "marked") {
				t.Errorf("the error gives away a value: %v", firstErr)
			}
			// DeepCopy panics on anything that is not a JSON value.
			want := first.DeepCopy()
			if first != nil {
				mark(first.Object, "changed", true)
			}
			second, secondErr := step()
			equal(t, second, want)
			equal(t, fmt.Sprint(secondErr), fmt.Sprint(firstErr))
			equal(t, source, sourceBefore)
			equal(t, target, targetBefore)
		}
	})
}

// mark overwrites, in place, either every scalar or the strings that the tables
// treat as secret. The others stay, so that transforms still succeed on them.
func mark(value any, marker string, all bool) any {
	switch v := value.(type) {
	case map[string]any:
		for key := range v {
			v[key] = mark(v[key], marker, all)
		}
	case []any:
		for i := range v {
			v[i] = mark(v[i], marker, all)
		}
	default:
		if s, _ := v.(string); all || strings.Contains(s, secret) {
			return s + marker
		}
	}
	return value
}
