package xcrd

import (
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

type (
	definition = xpv1.CompositeResourceDefinition
	generator  func(*definition) (*extv1.CustomResourceDefinition, error)
)

const database = `
metadata: {name: xdbs.example.org, uid: u, labels: {team: data}}
spec:
  group: example.org
  names: {kind: XDB, plural: xdbs}
  claimNames: {kind: DB, plural: dbs}
  metadata: {labels: {tier: gold}}
  versions:
  - {name: v1, served: true, referenceable: false, schema: {openAPIV3Schema: {type: object}}}
  - name: v2
    served: true
    referenceable: true
    schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {size: {type: object, default: {b: 1, a: 2}}}}}}}
`

func parse(t *testing.T, edit func(*definition)) *definition {
	t.Helper()
	xrd := &definition{}
	if err := yaml.UnmarshalStrict([]byte(database), xrd); err != nil {
		t.Fatal(err)
	}
	edit(xrd)
	return xrd
}

func unedited(*definition) {}

func TestGeneratedCRDs(t *testing.T) {
	namespaced := func(d *definition) {
		d.Spec.Scope, d.Spec.ClaimNames = new(xpv1.CompositeResourceScopeNamespaced), nil
	}
	for name, tc := range map[string]struct {
		generate     generator
		edit         func(*definition)
		name, single string
		scope        extv1.ResourceScope
		inSpec       string
		status       []string
	}{
		"LegacyXR": {ForComposite, unedited, "xdbs.example.org", "xdb", extv1.ClusterScoped, "claimRef",
			[]string{"claimConditionTypes", "conditions", "connectionDetails", "lastHandledReconcileAt"}},
		"NamespacedXR": {ForComposite, namespaced, "xdbs.example.org", "xdb", extv1.NamespaceScoped, "crossplane",
			[]string{"conditions", "crossplane", "lastHandledReconcileAt"}},
		"Claim": {ForClaim, unedited, "dbs.example.org", "db", extv1.NamespaceScoped, "resourceRef",
			[]string{"claimConditionTypes", "conditions", "connectionDetails"}},
	} {
		t.Run(name, func(t *testing.T) {
			xrd := parse(t, tc.edit)
			crd, err := tc.generate(xrd)
			if err != nil {
				t.Fatal(err)
			}
			if !reflect.DeepEqual(xrd, parse(t, tc.edit)) {
				t.Errorf("the XRD was modified: %+v", xrd)
			}
			if crd.Name != tc.name || crd.Spec.Scope != tc.scope || crd.Spec.Names.Singular != tc.single || !metav1.IsControlledBy(crd, xrd) {
				t.Errorf("got metadata %+v, scope %s and names %+v", crd.ObjectMeta, crd.Spec.Scope, crd.Spec.Names)
			}
			if want := map[string]string{"team": "data", "tier": "gold"}; !maps.Equal(crd.Labels, want) {
				t.Errorf("got labels %v, want %v", crd.Labels, want)
			}
			for _, v := range crd.Spec.Versions {
				top := v.Schema.OpenAPIV3Schema.Properties
				_, added := top["spec"].Properties[tc.inSpec]
				status := slices.Sorted(maps.Keys(top["status"].Properties))
				if v.Storage != (v.Name == "v2") || !added || !slices.Equal(status, tc.status) {
					t.Errorf("%s: storage is %t, spec.%s exists is %t, status has %v", v.Name, v.Storage, tc.inSpec, added, status)
				}
			}
		})
	}
}

func TestInvalidXRDsAreRefusedWithTheCause(t *testing.T) {
	both, claim := []generator{ForComposite, ForClaim}, []generator{ForClaim}
	for want, tc := range map[string]struct {
		generators []generator
		edit       func(*definition)
	}{
		`version "v1" has no schema`:   {both, func(d *definition) { d.Spec.Versions[0].Schema = nil }},
		"referenceable but not served": {both, func(d *definition) { d.Spec.Versions[1].Served = false }},
		"0 versions are referenceable": {both, func(d *definition) { d.Spec.Versions = nil }},
		"2 versions are referenceable": {both, func(d *definition) { d.Spec.Versions[0].Referenceable = true }},
		"cannot parse":                 {both, func(d *definition) { d.Spec.Versions[0].Schema.OpenAPIV3Schema.Raw = []byte(`{"type": 1}`) }},
		"missing names":                {claim, func(d *definition) { d.Spec.ClaimNames = nil }},
		`"XDB" conflicts`:              {claim, func(d *definition) { d.Spec.ClaimNames.Kind = "XDB" }},
		`"xdbs" conflicts`:             {claim, func(d *definition) { d.Spec.ClaimNames.Plural = "xdbs" }},
	} {
		for _, generate := range tc.generators {
			if _, err := generate(parse(t, tc.edit)); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got error %v, want one with %q", err, want)
			}
		}
	}
}

func TestClaimName(t *testing.T) {
	for want, edit := range map[string]func(*definition){"dbs.example.org": unedited, "": func(d *definition) { d.Spec.ClaimNames = nil }} {
		if got := ClaimName(parse(t, edit)); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestSame(t *testing.T) {
	setDefault := func(raw string) func(*extv1.CustomResourceDefinition) {
		return func(c *extv1.CustomResourceDefinition) {
			c.Spec.Versions[1].Schema.OpenAPIV3Schema.Properties["spec"].Properties["size"].Default.Raw = []byte(raw)
		}
	}
	for name, tc := range map[string]struct {
		edit func(*extv1.CustomResourceDefinition)
		same bool
	}{
		"ServerFields":     {func(c *extv1.CustomResourceDefinition) { c.UID, c.Status.StoredVersions = "u", []string{"v2"} }, true},
		"EmptyAnnotations": {func(c *extv1.CustomResourceDefinition) { c.Annotations = map[string]string{} }, true},
		"DefaultReordered": {setDefault(`{"b": 1, "a": 2}`), true},
		"DefaultChanged":   {setDefault(`{"a": 3, "b": 1}`), false},
		"ForeignLabel":     {func(c *extv1.CustomResourceDefinition) { c.Labels["other"] = "x" }, false},
		"Orphaned":         {func(c *extv1.CustomResourceDefinition) { c.OwnerReferences = nil }, false},
	} {
		// A deep copy of a schema shares its defaults with the original.
		want, wantErr := ForClaim(parse(t, unedited))
		live, liveErr := ForClaim(parse(t, unedited))
		if err := errors.Join(wantErr, liveErr); err != nil {
			t.Fatal(err)
		}
		tc.edit(live)
		if same, err := Same(live, want); err != nil || same != tc.same {
			t.Errorf("%s: got %t and error %v, want %t", name, same, err, tc.same)
		}
	}
}
