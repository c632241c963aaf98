package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

// A dialect is a way in which a Composition of mode Resources may be stored.
type dialect struct{ spec, template, patch string }

var (
	asWritten = dialect{}
	// asStored has the defaults that the CRD of Crossplane v1.20 fills in.
	asStored = dialect{
		spec:     "mode: Resources, publishConnectionDetailsWithStoreConfigRef: {name: default},",
		template: "readinessChecks: [{type: MatchCondition, matchCondition: {type: Ready, status: 'True'}}],",
		patch:    "type: FromCompositeFieldPath,",
	}
)

func inBothDialects(t *testing.T, test func(*testing.T, dialect)) {
	t.Parallel()
	t.Run("AsWritten", func(t *testing.T) { test(t, asWritten) })
	t.Run("AsStored", func(t *testing.T) { test(t, asStored) })
}

// resource returns a template, which is anonymous if it has no name.
func (d dialect) resource(name string, fields ...string) string {
	if name != "" {
		fields = append(fields, "name: "+name)
	}
	return "{" + d.template + strings.Join(fields, ", ") + "}"
}

func (d dialect) fromXR(from, to string) string {
	return fmt.Sprintf("{%s fromFieldPath: %q, toFieldPath: %q}", d.patch, from, to)
}

func toXR(from, to string) string {
	return fmt.Sprintf("{type: ToCompositeFieldPath, fromFieldPath: %q, toFieldPath: %q}", from, to)
}

func patches(all ...string) string { return "patches: [" + strings.Join(all, ", ") + "]" }

// templates creates the Composition "main" from templates.
func (w claimWorld) templates(d dialect, resources ...string) string {
	w.T.Helper()
	return w.CompositionOf("main", w.xrs, "%s resources: [%s]", d.spec, strings.Join(resources, ", "))
}

func (w claimWorld) providerConfigs() h.Kind {
	w.T.Helper()
	return w.Own("ProviderConfig", h.Cluster).InstallWith("versions: [" + anySchema + "]")
}

func TestAnonymousTemplateBehindALossyWebhookIsStill(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d dialect) {
		w := newClaimWorldOf(suite.Parallel(t), "{type: object}")
		const version = "{name: %s, served: true, storage: %t, subresources: {status: {}}, schema: {openAPIV3Schema: %s}}"
		lossy := w.Own("Lossy", h.Cluster).InstallWith(fmt.Sprintf("%s, versions: ["+version+", "+version+"]", w.Conversion(),
			"v1", false, h.WidgetSchema, "v2", true, strings.Replace(h.WidgetSchema, "other: {type: string},", "", 1)))
		w.templates(d, d.resource("", lossy.Base("spec: {value: kept, other: lost}")))
		lossy.Version("v2").As("provider").Provide(h.MarkReady)

		m := w.Meter()
		w.claim(w.app, "spec: {}")
		name := lossy.AwaitAll(1, value("kept"), h.Has("spec.other", nil))[0].Name()
		w.Still()
		w.AtMost(1, m.Writes().To(lossy))

		lossy.Patch(name, "spec: {value: drifted}")
		lossy.Await(name, value("kept"))
		w.Still()
	})
}

// clusterTemplates are a network as a nested XR, a ProviderConfig, a control
// plane that waits for the network, and 13 resources that wait for that.
func (w claimWorld) clusterTemplates(d dialect, networks, configs h.Kind) []string {
	required := func(from string) string {
		return fmt.Sprintf("{%s fromFieldPath: %s, toFieldPath: spec.parent, policy: {fromFieldPath: Required}}", d.patch, from)
	}
	all := []string{
		d.resource("network", networks.Base("spec: {}"), patches(toXR("status.value", "status.names[0]"))),
		d.resource("config", configs.Base("spec: {}"), patches(d.fromXR("spec.claimRef.name", "metadata.name"))),
		d.resource("control-plane", w.widgets.Base("spec: {writeConnectionSecretToRef: {namespace: %s, name: source}}", w.ID),
			patches(required(`"status.names[0]"`), toXR("status.id", "status.value")),
			"connectionDetails: [{fromConnectionSecretKey: kubeconfig}, {name: id, fromFieldPath: status.id}]"),
	}
	for i := range 13 {
		all = append(all, d.resource(fmt.Sprint("addon-", i), w.widgets.Base("spec: {}"),
			patches("{type: PatchSet, patchSetName: region}", d.fromXR("status.value", "spec.parent"))))
	}
	return all
}

func TestClusterStyleCompositionTurnsReadyQuietly(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d dialect) {
		w := newClaimWorld(suite.Parallel(t))
		networks, configs := w.XRD("XNetwork", h.LegacyCluster), w.providerConfigs()
		w.CompositionOf("network", networks, "%s resources: [%s]", d.spec,
			d.resource("vpc", w.widgets.Base("spec: {}"), patches(toXR("status.id", "status.value"))))
		w.CompositionOf("main", w.xrs, "%s writeConnectionSecretsToNamespace: %s, patchSets: [{name: region, %s}], resources: [%s]",
			d.spec, w.ID, patches(d.fromXR("spec.value", "spec.region")), strings.Join(w.clusterTemplates(d, networks, configs), ", "))
		w.Secrets().Create("source", "stringData: {kubeconfig: first}")
		w.widgets.As("provider").Provide(func(o h.Object) string {
			able := o.ResourceName() == "vpc" || o.Get("spec.parent") != nil
			return when(able && !o.Is(h.Ready), fmt.Sprintf("status: {id: %s-id, conditions: [{type: Ready, status: 'True', reason: Available}]}", o.ResourceName()))
		})

		m := w.Meter()
		w.claim(w.app, "spec: {value: north, writeConnectionSecretToRef: {name: copy}}")
		w.Secrets().Await("copy", secretHas("kubeconfig", "first"), secretHas("id", "control-plane-id"))
		w.claims.Expect(w.app, statusValue("control-plane-id"), h.Has("status.names", []string{"vpc-id"}))
		configs.Expect(w.app)
		w.widgets.AwaitAll(15, h.Has("metadata.labels[crossplane.io/claim-name]", w.app), func(o h.Object) error {
			if !strings.HasPrefix(o.ResourceName(), "addon") {
				return nil
			}
			return o.Check(h.Has("spec", h.Object{"parent": "control-plane-id", "region": "north"}))
		})
		// Events are sent in order, and on a busy machine long after their cause.
		w.AwaitEvent(w.app, "PropagateConnectionSecret")
		w.Still()
		events := m.Writes().To(w.Kind("v1", "Event"))
		t.Logf("%d writes, %d of them events", len(m.Writes()), len(events))
		// Two XRs and a claim each tell of a few steps, and no resource adds any.
		w.AtMost(12, events)

		w.Secrets().Patch("source", "stringData: {kubeconfig: second}")
		w.Secrets().Await("copy", secretHas("kubeconfig", "second"))
	})
}

// tagFight starts a claim with a ProviderConfig and a Widget whose tags a provider contests.
func (w claimWorld) tagFight(d dialect) (m *h.Meter, start time.Time, xr string) {
	w.T.Helper()
	w.templates(d, d.resource("contested", w.widgets.Base("spec: {tags: [{key: ours}]}")), d.resource("config", w.providerConfigs().Base("spec: {}")))
	w.widgets.As("provider").Provide(h.MarkReady)
	w.widgets.As("tagger").Provide(h.AddTag)
	m, start = w.Settle(), time.Now()
	return m, start, w.claim(w.app, "spec: {}")
}

func TestLegacyFightCostsFortyWrites(t *testing.T) {
	inBothDialects(t, func(t *testing.T, d dialect) {
		w := newClaimWorld(suite.Parallel(t))
		m, start, xr := w.tagFight(d)
		w.xrs.Await(xr, damped("Fight", "contested", "spec.tags", "tagger"))
		time.Sleep(time.Until(start.Add(20 * time.Second)))
		t.Logf("%d writes in %s", len(m.Writes()), time.Since(start).Round(time.Second))
		w.AtMost(40, m.Writes())
		w.claims.Expect(w.app, h.Ready)

		w.policy("yield", "action: Yield")
		w.xrs.Await(xr, damped("applies Yield"))
		w.holds()
		w.widgets.AwaitAll(1, h.Len("spec.tags", 2))
	})
}

func TestTemplateLeavesAProvidersOwnEntriesAlone(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	d := asStored
	w.templates(d, d.resource("w", w.widgets.Base("spec: {labels: {ours: a}}"), patches(d.fromXR("spec.value", "spec.value"),
		"{fromFieldPath: status.names, toFieldPath: spec.names, policy: {mergeOptions: {appendSlice: true}}}", toXR("status.names", "status.names"))))
	w.widgets.As("provider").Provide(h.MarkReady)
	w.claim(w.app, "spec: {value: a}")
	name := w.widgets.AwaitAll(1)[0].Name()
	w.widgets.As("provider").Patch(name, "spec: {labels: {theirs: b}, filled: in, names: [theirs]}")
	w.widgets.As("provider").Patch(name, "status: {names: [ours]}")
	w.claims.Patch(w.app, "spec: {value: b}")
	w.widgets.Await(name, h.Has("spec", h.Object{"value": "b", "filled": "in", "labels": h.Object{"ours": "a", "theirs": "b"}, "names": []string{"theirs", "ours"}}))
	w.Still()
}

func TestPatchToTheXRsSpecMeetsTheClaim(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	w.templates(asWritten, asWritten.resource("w", w.widgets.Base("spec: {ref: patched}"), patches(toXR("spec.ref", "spec.ref"))))
	w.widgets.As("provider").Provide(h.MarkReady)
	xr := w.claim(w.app, "spec: {value: a}")
	w.xrs.Await(xr, h.Has("spec.ref", "patched"))
	w.Still()

	// Now each side has its own idea of the field.
	w.claims.Patch(w.app, "spec: {ref: claimed}")
	w.Eventually(func() error {
		if w.xrs.Get(xr).Is(damped("spec.ref")) {
			return nil
		}
		return w.claims.Get(w.app).Check(damped("spec.ref"))
	})
	w.slowOver(w.xrs)
}

func TestOneBadTemplateLeavesTheOthersWorking(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	d := asWritten
	w.templates(d, d.resource("good", w.widgets.Base("spec: {}"), patches(d.fromXR("spec.value", "spec.value"))),
		d.resource("fussy", w.widgets.Base("spec: {}"), patches(d.fromXR("spec.ref", "spec.ref"),
			"{fromFieldPath: spec.value, transforms: [{type: map, map: {known: mapped}}]}")))
	w.widgets.As("provider").Provide(h.MarkReady)
	xr := w.claim(w.app, "spec: {value: known}")
	before := sorted(field(w.widgets.AwaitAll(2), "metadata.uid"))

	w.claims.Patch(w.app, "spec: {value: unknown}")
	w.xrs.Await(xr, failing("fussy", "patch", "1"))
	w.claims.Await(w.app, h.Synced, claimWaiting)
	w.Eventually(func() error {
		return same("values", sorted(field(w.widgets.Live(), "spec.value")), []string{"mapped", "unknown"})
	})
	w.claims.Patch(w.app, "spec: {value: known}")
	w.claims.Await(w.app, h.Synced, h.Ready)
	w.Must(same("objects", sorted(field(w.widgets.Live(), "metadata.uid")), before))
}

func TestSwitchFromResourcesToAPipelineRecreatesNothing(t *testing.T) {
	w := newClaimWorld(suite.Parallel(t))
	d := asStored
	template := func(name string) string {
		return d.resource(name, w.widgets.Base("spec: {dropped: later}"), patches(d.fromXR("spec.value", "spec.value")))
	}
	main := w.templates(d, template("w1"), template("w0"))
	w.widgets.As("provider").Provide(h.MarkReady)
	w.claim(w.app, "spec: {value: a, count: 2}")
	before := sorted(field(w.widgets.AwaitAll(2), "metadata.uid"))
	claims, m := w.claims.Record(), w.Settle()

	fn := w.Function("fn", func(c *h.Call) {
		for _, name := range []string{"w0", "w1"} {
			c.Compose(name, w.widgets, "spec: {value: %q, dropped: later, by: pipeline}", c.XR.Str("spec.value"))
		}
	})
	w.Compositions().Patch(main, "spec: {mode: Pipeline, resources: null, pipeline: [%s]}", fn.Step("render"))
	w.widgets.AwaitAll(2, h.Has("spec.by", "pipeline"))
	w.Still()

	// The pipeline now owns what the templates wrote, and so can remove it.
	fn.Set(w.managed)
	w.claims.Patch(w.app, "spec: {value: b}")
	after := w.widgets.AwaitAll(2, h.Has("spec", h.Object{"value": "b"}))
	w.Still()
	w.Must(same("objects", sorted(field(after, "metadata.uid")), before))
	w.AtMost(0, m.Writes().To(w.widgets).Verb("delete"))
	for _, claim := range claims() {
		w.Must(claim.Check(h.Ready))
	}
}

func TestTemplatesAcrossARestartAndUnderStrictReadiness(t *testing.T) {
	w := newClaimWorld(suite.Alone(t))
	d := asStored
	w.templates(d, d.resource("w", w.widgets.Base("spec: {}"), patches(d.fromXR("spec.value", "spec.value"), toXR("spec.value", "status.value"))),
		d.resource("config", w.providerConfigs().Base("spec: {}")))
	w.widgets.As("provider").Provide(h.MarkReady)
	xr := w.claim(w.app, "spec: {value: a}")
	m := w.Settle()
	w.RestartCore()
	w.awaitMetric(1, "stillplane_passes_total")
	w.Still()
	w.AtMost(0, m.Writes())

	w.RestartCore("--readiness=strict")
	w.xrs.Await(xr, h.Cond("Ready", "False", "config"))
	w.claims.Await(w.app, claimWaiting)
}
