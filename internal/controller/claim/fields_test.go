package claim

import (
	"strings"
	"testing"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"github.com/stillplane/stillplane/internal/apply"
)

const (
	resourceRef = "resourceRef: {apiVersion: example.org/v1, kind: XDB, name: db-x}"
	claimRef    = "claimRef: {apiVersion: example.org/v1, kind: DB, namespace: shop, name: db}"
)

func parse[T any](t *testing.T, fields string) (v T) {
	t.Helper()
	if err := yaml.Unmarshal([]byte("{"+fields+"}"), &v); err != nil {
		t.Fatal(err)
	}
	return v
}

func object(t *testing.T, kind, namespace, name, fields string) *unstructured.Unstructured {
	t.Helper()
	o := &unstructured.Unstructured{Object: parse[map[string]any](t, fields)}
	o.SetAPIVersion("example.org/v1")
	o.SetKind(kind)
	o.SetNamespace(namespace)
	o.SetName(name)
	return o
}

func TestWhatEachSideTakesFromTheOther(t *testing.T) {
	const selected = "compositionRef: {name: c}, compositionRevisionRef: {name: c-2}, "
	for name, tc := range map[string]struct {
		xrd, claim, xr string
		backfill       bool
		// toClaim is what the claim's spec gains, and toXR the XR's spec.
		toClaim, toXR string
	}{
		"OneSidedFields": {
			claim: "size: 1, compositeDeletePolicy: Foreground, writeConnectionSecretToRef: {name: s}, resourceRefs: [], claimRef: {name: other}",
			toXR:  "size: 1",
		},
		"Automatic": {
			xr:      selected + "compositionUpdatePolicy: Automatic, compositionRevisionSelector: {matchLabels: {a: b}}",
			toClaim: selected + "compositionRevisionSelector: {matchLabels: {a: b}}",
			toXR:    "compositionRef: {name: c}, compositionRevisionSelector: {matchLabels: {a: b}}",
		},
		"ClaimsCompositionWins": {claim: "compositionRef: {name: mine}", xr: "compositionRef: {name: c}", toXR: "compositionRef: {name: mine}"},
		"EnforcedCompositionWins": {
			xrd: "enforcedCompositionRef: {name: c}", claim: "compositionRef: {name: mine}", xr: "compositionRef: {name: c}",
			toClaim: "compositionRef: {name: c}",
		},
		"ManualByDefault": {xrd: "defaultCompositionUpdatePolicy: Manual", claim: selected, toXR: selected},
		"PinnedWhileAutomatic": {
			claim: "compositionUpdatePolicy: Manual, compositionRevisionRef: {name: c-1}",
			xr:    "compositionUpdatePolicy: Automatic, compositionRevisionRef: {name: c-2}",
			toXR:  "compositionUpdatePolicy: Manual, compositionRevisionRef: {name: c-1}",
		},
		"NoBackfill": {claim: "disk: {size: 1}", xr: "disk: {size: 2, type: ssd}", toXR: "disk: {size: 1}"},
		"Backfill": {
			backfill: true, claim: "disk: {size: 1}", xr: "disk: {size: 2, type: ssd}, resourceRefs: [], writeConnectionSecretToRef: {name: s}",
			toClaim: "disk: {type: ssd}", toXR: "disk: {size: 1, type: ssd}",
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := binding{
				xrd:   parse[*xpv1.CompositeResourceDefinition](t, "spec: {"+tc.xrd+"}"),
				claim: object(t, "DB", "shop", "db", "spec: {"+tc.claim+"}"),
				xr:    object(t, "XDB", "", "db-x", "spec: {"+tc.xr+"}"), backfill: tc.backfill,
			}
			cached, before := b.claim, b.claim.DeepCopy()
			var patch *unstructured.Unstructured
			patch, b.claim = b.forClaim()
			if want := parse[map[string]any](t, "metadata: {finalizers: ["+finalizer+"]}, spec: {"+resourceRef+", "+tc.toClaim+"}"); !apply.Equal(patch.Object, want) {
				t.Errorf("the claim gets %v, want %v", patch.Object, want)
			}
			if got, want := b.forXR().Object["spec"], parse[map[string]any](t, claimRef+", "+tc.toXR); !apply.Equal(got, want) {
				t.Errorf("the XR gets %v, want %v", got, want)
			}
			if again, _ := b.forClaim(); again != nil {
				t.Errorf("the patched claim still lacks %v", again.Object)
			}
			if !apply.Equal(cached.Object, before.Object) {
				t.Errorf("the cached claim was modified: %v", cached.Object)
			}
		})
	}
}

func TestMayBind(t *testing.T) {
	const composed = "metadata: {labels: {crossplane.io/composite: root}, ownerReferences: [{kind: XRoot, name: root, controller: true}]}"
	ref := func(from, to string) string { return "spec: {" + strings.Replace(claimRef, from, to, 1) + "}" }
	for xr, refusal := range map[string]string{
		"":                           "",
		ref("v1", "v1"):              "",
		ref("v1", "v2"):              "",
		ref("shop", "bank"):          `bound to claim "db"`,
		ref("name: db", "name: db2"): `bound to claim "db2"`,
		ref("DB", "Cache"):           "bound to claim",
		ref(".org", ".com"):          "bound to claim",
		composed:                     `composed by XRoot "root"`,
		"metadata: {deletionTimestamp: '2026-01-01T00:00:00Z'}": "being deleted",
	} {
		err := mayBind(object(t, "XDB", "", "db-x", xr), object(t, "DB", "shop", "db", ""))
		if (err == nil) != (refusal == "") || err != nil && !strings.Contains(err.Error(), refusal) {
			t.Errorf("%s: got %v, want refusal %q", xr, err, refusal)
		}
	}
}

func TestGeneratedNames(t *testing.T) {
	for _, name := range []string{"db", strings.Repeat("x", 63)} {
		seen := map[string]bool{}
		for _, uid := range []string{"a", "b"} {
			claim := object(t, "DB", "shop", name, "metadata: {uid: "+uid+"}")
			for attempt := range uint64(2) {
				got := generateName(claim, attempt)
				if seen[got] || got != generateName(claim, attempt) || len(got) != min(len(name)+6, 63) || validation.IsDNS1123Label(got) != nil {
					t.Errorf("claim %s with UID %s, attempt %d: got %q after %v", name, uid, attempt, got, seen)
				}
				seen[got] = true
			}
		}
	}
}
