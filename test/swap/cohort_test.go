package swap

import (
	"encoding/base64"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	h "github.com/stillplane/stillplane/test/harness"
)

// A cohort is one of everything that a swap must carry over. Its name is in the
// name, namespace or API group of all its objects.
type cohort struct {
	*cluster
	name, group string

	function   *h.Function
	functionIP string

	buckets, localBuckets, queues h.Kind
	// xrs has a kind of each scope that the release knows. The first offers claims.
	xrs    []h.Kind
	claims h.Kind

	// edition counts the edits of Compositions, and value is what every XR asks for.
	edition int
	value   string
}

func (c *cluster) cohort(name string) *cohort {
	co := &cohort{cluster: c, name: name, group: name + "." + c.Group}
	co.function = c.NewFunction(name+"-function", co.compose)
	co.buckets, co.localBuckets = c.global("cloud."+co.group+"/v2", "Bucket"), co.local("cloud."+co.group+"/v2", "LocalBucket")
	co.queues = c.global("safe."+co.group+"/v1", "Queue")
	co.xrs, co.claims = []h.Kind{c.global(co.group+"/v1", "XLegacy")}, co.local(co.group+"/v1", "Claim")
	if !c.v1 {
		co.xrs = append(co.xrs, c.global(co.group+"/v1", "XGlobal"), co.local(co.group+"/v1", "XLocal"))
	}
	return co
}

func (co *cohort) named(suffix string) string { return co.Name(co.name + "-" + suffix) }

func (co *cohort) local(apiVersion, kind string) h.Kind { return co.Kind(apiVersion, kind).In(co.name) }

func (co *cohort) usages() h.Kind { return co.global("apiextensions.crossplane.io/v1beta1", "Usage") }

// machinery returns the fields of an XR's spec that are Crossplane's own.
func (co *cohort) machinery(xrs h.Kind, fields string) string {
	if xrs == co.xrs[0] {
		return fields
	}
	return "crossplane: {" + fields + "}"
}

func (co *cohort) create() {
	co.Namespace(co.name)
	co.installPackages()
	co.runPackages()
	co.define()

	// These stay on the first revision of their Compositions.
	co.value = "v0"
	for _, xrs := range co.xrs {
		xrs.Create("manual", "spec: {value: v0, %s}", co.machinery(xrs, "compositionUpdatePolicy: Manual"))
	}
	for _, xrs := range co.xrs {
		co.awaitComposed(xrs, "manual", 0)
	}
	co.editCompositions()

	for _, xrs := range co.xrs {
		xrs.Create("automatic", "spec: {value: v0, ref: nested}")
	}
	for claim, composition := range co.claimed() {
		co.claims.Create(claim, "{metadata: {labels: {team: a}}, spec: {value: v0, compositionRef: {name: %s}, writeConnectionSecretToRef: {name: %s}}}", composition, claim)
	}
	co.buckets.Create("precious", "spec: {value: a}")
	co.createSpares()
	co.await()
}

// claimed returns each claim's Composition.
func (co *cohort) claimed() map[string]string {
	claims := map[string]string{"piped": co.composition(co.xrs[0])}
	if co.v1 {
		claims["templated"] = co.named("templates")
	}
	return claims
}

// The spares are deleted by the next edit, so by the other side.
func (co *cohort) spare() string { return "spare-" + co.value }

func (co *cohort) createSpares() {
	co.claims.Create(co.spare(), "spec: {compositeDeletePolicy: Background}")
	for _, xrs := range co.xrs {
		xrs.Create(co.spare(), "spec: {}")
	}
	co.usages().Create(co.named(co.spare()), "spec: {of: {apiVersion: %s, kind: Bucket, resourceRef: {name: precious}}, reason: It is precious}", co.buckets.APIVersion)
}

func (co *cohort) deleteSpares() {
	bound := co.claims.Get(co.spare()).Str("spec.resourceRef.name")
	co.claims.Delete(co.spare())
	co.usages().Delete(co.named(co.spare()))
	for _, xrs := range co.xrs {
		xrs.Delete(co.spare())
		xrs.AwaitGone(co.spare())
	}
	co.claims.AwaitGone(co.spare())
	co.xrs[0].AwaitGone(bound)
	co.usages().AwaitGone(co.named(co.spare()))
	co.buckets.Await("precious", h.Has(inUse, nil))
}

// edit changes or deletes something of each kind, and waits for the result.
func (co *cohort) edit() {
	co.awaitProtected(co.buckets, "precious")
	co.deleteSpares()
	co.upgradePackages(co.edition)
	co.editCompositions()
	co.value = fmt.Sprintf("v%d", co.edition)
	for _, xrs := range co.xrs {
		xrs.Patch("manual", "spec: {value: %s}", co.value)
		xrs.Patch("automatic", "spec: {value: %s}", co.value)
		co.XRDs().Patch(xrs.CRDName(), "spec: {metadata: {labels: {edit: %s}}}", co.value)
	}
	for claim := range co.claimed() {
		co.claims.Patch(claim, "spec: {value: %s}", co.value)
	}
	for _, xrs := range co.xrs {
		co.CRDs().Await(xrs.CRDName(), h.Has("metadata.labels.edit", co.value))
	}
	co.createSpares()
	co.await()
}

// await waits until everything is as its owner last asked.
func (co *cohort) await() {
	co.T.Helper()
	co.awaitPackages()
	for _, xrs := range co.xrs {
		co.awaitComposed(xrs, "manual", 0)
		parent := co.awaitComposed(xrs, "automatic", co.edition)
		co.awaitComposed(xrs, references(parent, xrs.Kind)[0], co.edition)
		xrs.Await(co.spare(), h.Ready)
	}
	for name := range co.claimed() {
		claim := co.claims.Version("v2").Await(name, h.Ready, h.Cond("Synced", "True"), h.Has("status.value", co.value))
		co.awaitComposed(co.xrs[0], claim.Str("spec.resourceRef.name"), co.edition)
		co.local("v1", "Secret").Await(name, h.Has("data", map[string][]byte{"value": []byte(co.value), "password": []byte(password)}))
	}
	co.claims.Await(co.spare(), h.Ready)
	co.usages().Await(co.named(co.spare()), h.Ready)
}

// awaitComposed waits for an XR whose resources have the present value and a
// Composition's edition, and nothing from an earlier value.
func (co *cohort) awaitComposed(xrs h.Kind, name string, edition int) (xr h.Object) {
	co.T.Helper()
	buckets := co.bucketsOf(xrs.Namespace)
	co.Within(2*h.Patience, func() error {
		xr = xrs.Get(name)
		if err := xr.Check(h.Ready, h.Cond("Synced", "True"), h.Has("status.value", co.value)); err != nil {
			return fmt.Errorf("%s: %w", co.name, err)
		}
		owned := map[string]h.Object{}
		for _, b := range buckets.Live() {
			if b.Is(controlledBy(name)) && b.Str("metadata.ownerReferences[0].kind") == xrs.Kind {
				owned[b.ResourceName()] = b
			}
		}
		want := []h.Check{h.Has("spec.value", co.value), h.Has("spec.edition", edition), h.Has("spec.tags", []string{"z", co.value, "a"})}
		if xr.Str("spec.compositionRef.name") == co.named("templates") {
			return owned["main"].Check(want...)
		}
		if len(owned) != 3 || owned["extra-"+co.value] == nil {
			return fmt.Errorf("%s %s has %d buckets, want main, user and extra-%s", xrs.Kind, name, len(owned), co.value)
		}
		// A key that another manager set would stay.
		return owned["main"].Check(append(want, h.Has("spec.marks", h.Object{co.value: "x"}), h.Has(inUse, "true"))...)
	})
	if xrs != co.xrs[0] {
		co.local("apps/v1", "Deployment").Await(references(xr, "Deployment")[0], h.Has("spec.template.spec.containers[0].env", []h.Object{{"name": strings.ToUpper(co.value), "value": "x"}}))
		co.local("v1", "Secret").Await(references(xr, "Secret")[0], h.Has("data.value", base64.StdEncoding.EncodeToString([]byte(co.value))))
	}
	return xr
}

const inUse = "metadata.labels[crossplane.io/in-use]"

func (co *cohort) awaitProtected(k h.Kind, name string) {
	co.T.Helper()
	co.Eventually(func() error {
		err := k.TryDelete(name, metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}})
		if err == nil || !strings.Contains(err.Error(), "is in-use by") {
			return fmt.Errorf("no Usage refused the deletion of %s: %w", name, err)
		}
		return nil
	})
}

func (co *cohort) bucketsOf(namespace string) h.Kind {
	if namespace != "" {
		return co.localBuckets
	}
	return co.buckets
}

// references returns the names of an XR's resources of one kind.
func references(xr h.Object, kind string) (names []string) {
	for _, ref := range append(xr.List("spec.resourceRefs"), xr.List("spec.crossplane.resourceRefs")...) {
		if ref.Str("kind") == kind {
			names = append(names, ref.Str("name"))
		}
	}
	return names
}
