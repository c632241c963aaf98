package xcrd

import (
	"slices"
	"strings"
	"testing"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	"sigs.k8s.io/yaml"
)

func withSchema(schema string) func(*definition) {
	return func(d *definition) {
		d.Spec.Scope, d.Spec.ClaimNames = new(xpv1.CompositeResourceScopeNamespaced), nil
		d.Spec.Versions[1].Schema.OpenAPIV3Schema.Raw, _ = yaml.YAMLToJSON([]byte(schema)) // Rendering refuses a bad one.
	}
}

func TestIgnored(t *testing.T) {
	for name, tc := range map[string]struct {
		edit func(*definition)
		want []string
	}{
		"Nothing": {unedited, nil},
		"Usual": {withSchema(`{type: object, required: [spec], properties: {kind: {type: string, description: a}, metadata: {type: object},
		  spec: {type: object, title: a, required: [count], properties: {count: {type: integer, minimum: 0, default: 0, nullable: false}, m: {type: object, default: {}, properties: {}}}}}}`), nil},
		"Dropped": {withSchema(`{required: [spec, status], properties: {data: {type: string}, metadata: {properties: {name: {pattern: a}}},
		  spec: {anyOf: [{required: [a]}], default: {}, properties: {a: {type: string, longest: 1}}}, status: {x-kubernetes-preserve-unknown-fields: true}}}`),
			[]string{
				"properties.data", "properties.metadata.properties.name.pattern", "properties.spec.anyOf", "properties.spec.default", "properties.spec.properties.a.longest",
				"properties.status.x-kubernetes-preserve-unknown-fields", "required",
			}},
		"DeletePolicyOfClaims": {func(d *definition) { d.Spec.DefaultCompositeDeletePolicy = new(corev2.CompositeDeleteForeground) }, nil},
		"DeletePolicyOfNone": {func(d *definition) {
			d.Spec.ClaimNames, d.Spec.DefaultCompositeDeletePolicy = nil, new(corev2.CompositeDeleteForeground)
		}, []string{"spec.defaultCompositeDeletePolicy"}},
		"Overruled": {func(d *definition) {
			d.Spec.EnforcedCompositionRef, d.Spec.DefaultCompositionRef = &xpv1.CompositionReference{Name: "a"}, &xpv1.CompositionReference{Name: "b"}
		}, []string{"spec.defaultCompositionRef"}},
	} {
		t.Run(name, func(t *testing.T) {
			xrd := parse(t, tc.edit)
			crd, err := ForComposite(xrd)
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			for _, text := range Ignored(xrd, crd) {
				got = append(got, strings.Fields(text)[0])
			}
			if !slices.Equal(got, tc.want) {
				t.Errorf("got %q, want %q", got, tc.want)
			}
		})
	}
}

func TestAdditionsKeepWhatTheXRDHas(t *testing.T) {
	crd, err := ForComposite(parse(t, withSchema("properties: {status: {properties: {crossplane: {type: object, properties: {mine: {type: string}}}}}}")))
	if err != nil {
		t.Fatal(err)
	}
	v := crd.Spec.Versions[1]
	if fields := v.Schema.OpenAPIV3Schema.Properties["status"].Properties["crossplane"].Properties; fields["mine"].Type == "" || fields["deletionPolicy"].Type == "" {
		t.Errorf("status.crossplane has %v", fields)
	}
	var columns []string
	for _, c := range v.AdditionalPrinterColumns {
		columns = append(columns, c.Name)
	}
	if want := []string{"SYNCED", "READY", "COMPOSITION", "COMPOSITIONREVISION", "RESPONSIVE", "AGE"}; !slices.Equal(columns, want) {
		t.Errorf("got columns %q, want %q", columns, want)
	}
}
