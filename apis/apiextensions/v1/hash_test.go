package v1

import (
	"os"
	"testing"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	"sigs.k8s.io/yaml"
)

// What Crossplane v1.20.11's types and Hash give for the files in testdata,
// once its CRD has defaulted them.
const (
	v120Resources = "0c7542c11ba4f3b1bfb73a1807db3d72c47048ca6478f155e1ab8ffb6d30794e"
	v120Pipeline  = "9b93fefbfb19ede7820f89b156726c6e939cd22a97c6a5df1fcae93a1ab5956b"
)

func load[T Composition | xpv1.Composition](t *testing.T, name string) *T {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name + ".yaml")
	if err != nil {
		t.Fatal(err)
	}
	var c T
	if err := yaml.UnmarshalStrict(data, &c); err != nil {
		t.Fatal(err)
	}
	return &c
}

// v2Hash is the API module's own hash of the test pipeline. Without a resolve
// policy it is v2.4's, and with the default one v2.5's.
func v2Hash(t *testing.T, policy *xpv1.CredentialResolvePolicy) string {
	t.Helper()
	c := load[xpv1.Composition](t, "pipeline")
	c.Spec.Mode = ModePipeline
	c.Spec.Pipeline[0].Credentials[0].ResolvePolicy = policy
	return c.Hash()
}

func TestHashIsCrossplanes(t *testing.T) {
	asWritten := func(*CompositionSpec) {}
	storedByV120 := func(s *CompositionSpec) {
		s.Mode = s.EffectiveMode()
		s.PublishConnectionDetailsWithStoreConfigRef = &StoreConfigReference{Name: "default"}
	}
	storedByV25 := func(s *CompositionSpec) {
		s.Mode, s.UnusedRevisionHistoryLimit = ModePipeline, new(int64(1))
		s.Pipeline[0].Credentials[0].ResolvePolicy = new(xpv1.CredentialResolvePolicyRequired)
	}
	v24 := v2Hash(t, nil)
	for name, tc := range map[string]struct {
		file  string
		store func(*CompositionSpec)
		want  string
	}{
		"pipeline as written":       {"pipeline", asWritten, v24},
		"pipeline stored by v1.20":  {"pipeline", storedByV120, v24},
		"pipeline stored by v2.5":   {"pipeline", storedByV25, v24},
		"resources as written":      {"resources", asWritten, v120Resources},
		"resources stored by v1.20": {"resources", storedByV120, v120Resources},
	} {
		t.Run(name, func(t *testing.T) {
			c := load[Composition](t, tc.file)
			tc.store(&c.Spec)
			before := string(toYAML(&c.Spec))
			rev := c.NewRevision(1)
			if got := c.Hash(); got != tc.want {
				t.Errorf("hash is %s, want %s", got, tc.want)
			}
			if rev.Name != c.Name+"-"+tc.want[:7] || rev.Labels[xpv1.LabelCompositionHash] != tc.want[:63] {
				t.Errorf("revision is %s with labels %v, want hash %s", rev.Name, rev.Labels, tc.want)
			}
			if string(toYAML(&c.Spec)) != before {
				t.Error("hashing changed the Composition")
			}
		})
	}
}

func TestMatcher(t *testing.T) {
	edits := map[string]func(*Composition){
		"label":              func(c *Composition) { c.Labels["tier"] = "iron" },
		"annotation":         func(c *Composition) { c.Annotations["owner"] = "nobody" },
		"function":           func(c *Composition) { c.Spec.Pipeline[0].FunctionRef.Name = "other" },
		"input":              func(c *Composition) { c.Spec.Pipeline[0].Input.Raw = []byte(`{"replicas":4}`) },
		"secrets' namespace": func(c *Composition) { c.Spec.WriteConnectionSecretsToNamespace = nil },
		"deletion policy":    func(c *Composition) { c.Spec.DeletionPolicy = xpv1.CompositionDeletionPolicyForeground },
		"resolve policy": func(c *Composition) {
			c.Spec.Pipeline[0].Credentials[0].ResolvePolicy = new(xpv1.CredentialResolvePolicyOptional)
		},
	}
	for maker, tc := range map[string]struct {
		hash        string
		annotations bool
	}{
		"v1.20":              {v120Pipeline, false},
		"v2.4":               {v2Hash(t, nil), true},
		"v2.5":               {v2Hash(t, new(xpv1.CredentialResolvePolicyRequired)), false},
		"an unknown release": {"0123456789012345678901234567890123456789012345678901234567890123", true},
	} {
		t.Run("made by "+maker, func(t *testing.T) {
			c := load[Composition](t, "pipeline")
			rev := c.NewRevision(1)
			rev.Labels[xpv1.LabelCompositionHash] = tc.hash[:63]
			if !tc.annotations {
				rev.Annotations = nil // Which leaves only the hash to go by.
			}
			if !c.Matcher()(rev) {
				t.Error("the revision does not match its Composition")
			}
			for what, edit := range edits {
				edited := c.DeepCopy()
				if edit(edited); edited.Matcher()(rev) {
					t.Errorf("the revision still matches after an edit of the %s", what)
				}
			}
		})
	}
}

func TestEffectiveMode(t *testing.T) {
	steps, templates := []xpv1.PipelineStep{{}}, LegacySpec{Resources: []ComposedTemplate{{}}}
	for name, tc := range map[string]struct {
		spec CompositionSpec
		want xpv1.CompositionMode
	}{
		"pipeline":       {CompositionSpec{Pipeline: steps}, ModePipeline},
		"resources":      {CompositionSpec{LegacySpec: templates}, ModeResources},
		"neither":        {CompositionSpec{}, ModePipeline},
		"both, and mode": {CompositionSpec{Mode: ModeResources, Pipeline: steps, LegacySpec: templates}, ModeResources},
	} {
		c := &Composition{Spec: tc.spec}
		if got, stored := c.Spec.EffectiveMode(), c.NewRevision(1).Spec.Mode; got != tc.want || stored != tc.want {
			t.Errorf("%s: mode is %s, and %s on the revision; want %s", name, got, stored, tc.want)
		}
	}
}
