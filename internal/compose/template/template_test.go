package template

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/yaml"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// secret stands in a field's value wherever a test expects an error.
const secret = "hunter2"

// fromYAML gives whole numbers as int64, as a Kubernetes client does.
func fromYAML[T any](t testing.TB, text string) (out T) {
	t.Helper()
	data, err := yaml.YAMLToJSON([]byte(text))
	if err == nil {
		err = json.Unmarshal(data, &out)
	}
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return out
}

// object takes the inside of a flow mapping.
func object(t testing.TB, fields string) *unstructured.Unstructured {
	t.Helper()
	return &unstructured.Unstructured{Object: fromYAML[map[string]any](t, "{apiVersion: a/v1, kind: K, "+fields+"}")}
}

func load(t testing.TB, spec string) []*Template {
	t.Helper()
	templates, err := Load(fromYAML[*v1.LegacySpec](t, spec))
	if err != nil {
		t.Fatal(err)
	}
	return templates
}

// loadOne loads the template "db", given the fields of its base and its own.
func loadOne(t testing.TB, base, fields string) *Template {
	t.Helper()
	return load(t, "resources: [{name: db, base: {apiVersion: a/v1, kind: K, "+base+"}, "+fields+"}]")[0]
}

// failed reports whether an error was expected, and checks err either way.
func failed(t *testing.T, err error, want string) bool {
	t.Helper()
	switch {
	case want == "" && err != nil:
		t.Fatal(err)
	case want != "" && (err == nil || !strings.Contains(err.Error(), want)):
		t.Fatalf("got error %v, want %q", err, want)
	case err != nil && strings.Contains(err.Error(), secret):
		t.Fatalf("the error gives away a value: %v", err)
	}
	return want != ""
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func TestLoadNeedsToTellTemplatesApart(t *testing.T) {
	for spec, want := range map[string]string{
		"resources: []": "at least one template",
		"resources: [{name: a}, {name: b}, {name: a}]": `resources[2]: the name "a" is already used by resources[0]`,
		"resources: [{name: a}, {}]":                   "resources[1]: either all",
		"resources: [{name: ''}, {name: a}]":           "resources[1]: either all",
		"resources: [{name: ''}, {}]":                  "",
	} {
		_, err := Load(fromYAML[*v1.LegacySpec](t, spec))
		failed(t, err, want)
	}
}

func TestAFaultStaysWithItsTemplate(t *testing.T) {
	const sets = `patchSets:
- {name: nested, patches: [{fromFieldPath: a}, {type: PatchSet, patchSetName: broken}]}
- {name: broken, patches: [{fromFieldPath: a, transforms: [{type: math}]}]}
`
	const base = "base: {apiVersion: v1, kind: K}, "
	for fields, want := range map[string]string{
		"":                       "base: it is not a JSON object",
		"base: [" + secret + "]": "base: it is not a JSON object",
		"base: {kind: K}":        "base: apiVersion and kind",
		"base: {apiVersion: v1, kind: K, metadata: 1}": "base: metadata is an integer",

		base + "patches: [{fromFieldPath: a}, {}]":                                                 "patches[1]: fromFieldPath is required for type FromCompositeFieldPath",
		base + "patches: [{type: ToCompositeFieldPath}]":                                           "patches[0]: fromFieldPath is required",
		base + "patches: [{type: CombineFromComposite, toFieldPath: a}]":                           "patches[0]: combine.variables is required",
		base + "patches: [{type: CombineToComposite, combine: {variables: [{fromFieldPath: a}]}}]": "patches[0]: toFieldPath is required",
		base + "patches: [{type: FromEnvironmentFieldPath}]":                                       `patches[0]: type "FromEnvironmentFieldPath" is not supported`,
		base + "patches: [{fromFieldPath: a, policy: {fromFieldPath: x}}]":                         `patches[0]: policy.fromFieldPath "x"`,
		base + "patches: [{type: PatchSet}]":                                                       "patches[0]: patchSetName is required",
		base + "patches: [{type: PatchSet, patchSetName: x}]":                                      `patches[0]: there is no patch set "x"`,
		base + "patches: [{type: PatchSet, patchSetName: nested}]":                                 `patches[0]: patch set "nested": patches[1]: a patch set cannot include another`,
		base + "patches: [{type: PatchSet, patchSetName: broken}]":                                 `patches[0]: patch set "broken": patches[0]: transforms[0]: math.multiply is required`,

		base + "readinessChecks: [{type: None}, {type: NonEmpty}]":     "readinessChecks[1]: fieldPath is required",
		base + "readinessChecks: [{type: MatchString, fieldPath: a}]":  "readinessChecks[0]: a matchString that is not empty",
		base + "readinessChecks: [{type: MatchInteger, fieldPath: a}]": "readinessChecks[0]: a matchInteger other than 0",
		base + "readinessChecks: [{type: Maybe}]":                      `readinessChecks[0]: type "Maybe"`,
	} {
		t.Run(want, func(t *testing.T) {
			templates := load(t, sets+"resources: [{"+base+"}, {"+fields+"}]")
			failed(t, templates[0].Err(), "")
			bad, o := templates[1], object(t, "")
			_, render := bad.Render(o, types.NamespacedName{})
			_, patch := bad.PatchComposite(o, o)
			_, ready := bad.Ready(o)
			_, details := bad.ConnectionDetails(o, nil)
			for _, err := range []error{bad.Err(), render, patch, ready, details} {
				failed(t, err, `template "resource 2": `+want)
			}
		})
	}
}

func TestRenderTakesItsNameFromTheRefOrAPatch(t *testing.T) {
	const base = "metadata: {name: base, namespace: base, labels: {a: b}}"
	ref := types.NamespacedName{Namespace: "refs", Name: "ref"}
	for _, tc := range []struct {
		ref           types.NamespacedName
		patches, want string
	}{
		{want: "metadata: {labels: {a: b}}"},
		{ref: ref, want: "metadata: {name: ref, namespace: refs, labels: {a: b}}"},
		{ref, "{fromFieldPath: id, toFieldPath: metadata.name}", "metadata: {name: xr, namespace: refs, labels: {a: b}}"},
	} {
		got, err := loadOne(t, base, "patches: ["+tc.patches+"]").Render(object(t, "id: xr"), tc.ref)
		failed(t, err, "")
		equal(t, got, object(t, tc.want))
	}
}

func TestPatchSetsExpandInPlace(t *testing.T) {
	template := load(t, `
patchSets: [{name: s, patches: [{fromFieldPath: b, toFieldPath: p}, {fromFieldPath: b, toFieldPath: q}, {type: ToCompositeFieldPath, fromFieldPath: q}]}]
resources:
- base: {apiVersion: a/v1, kind: K}
  patches: [{fromFieldPath: a, toFieldPath: p}, {type: PatchSet, patchSetName: s}, {fromFieldPath: c, toFieldPath: q}]`)[0]
	xr := object(t, "a: 1, b: 2, c: 3")
	composed, err := template.Render(xr, types.NamespacedName{})
	failed(t, err, "")
	equal(t, composed, object(t, "p: 2, q: 3"))
	xr, err = template.PatchComposite(xr, composed)
	failed(t, err, "")
	equal(t, xr, object(t, "a: 1, b: 2, c: 3, q: 3"))
}

func TestAMissingRequiredSourceCanBeRecognised(t *testing.T) {
	_, err := loadOne(t, "", "patches: [{fromFieldPath: a, policy: {fromFieldPath: Required}}]").Render(object(t, ""), types.NamespacedName{})
	if !errors.Is(err, ErrRequired) {
		t.Errorf("got %v", err)
	}
}
