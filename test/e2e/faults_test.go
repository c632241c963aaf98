package e2e

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

var (
	faultSeed  = flag.Uint64("fault-seed", 1, "seed of TestNoEventIsLost")
	faultSteps = flag.Int("fault-steps", 200, "number of edits and faults in TestNoEventIsLost")
)

// A storm makes random changes, and keeps a model of what they should lead to.
// Every XR composes the Widget "keep", and "count" resources of its
// Composition's kind. Each holds the values of the XR, of the Composition and of
// a required Secret.
type storm struct {
	world
	rand  *rand.Rand
	fn    *h.Function
	kinds [2]h.Kind // By Composition.

	xrModels map[string]*xrModel
	inputs   [2]string
	setting  string
	serial   int
	// deletedByTest holds UIDs.
	deletedByTest map[string]bool
}

type xrModel struct {
	composition, count int
	value              string
}

func TestNoEventIsLost(t *testing.T) {
	w := alone(t)
	t.Logf("-fault-seed=%d", *faultSeed)
	s := &storm{
		world: w, rand: rand.New(rand.NewPCG(*faultSeed, 0)), //nolint:gosec // Repeatable on purpose.
		kinds:    [2]h.Kind{w.widgets, w.ConfigMaps()},
		xrModels: map[string]*xrModel{}, deletedByTest: map[string]bool{},
	}
	s.fn = w.Function("fn", s.compose)
	for i := range s.kinds {
		s.inputs[i] = s.fresh()
		w.Composition(fmt.Sprint(i), w.xrs, s.step(i))
	}
	w.Secrets().Create("setting", "")
	s.editSetting()
	history := w.widgets.Record()
	for range 8 {
		s.createXR()
	}

	actions := slices.Concat(
		slices.Repeat([]func(){s.editXR, s.editXR, s.moveXR, s.drift, s.deleteResource}, 3),
		[]func(){s.createXR, s.deleteXR, s.editComposition, s.editSetting, s.unlabel, s.lag, s.cut, s.cut},
	)
	for i := 1; i <= *faultSteps; i++ {
		actions[s.rand.IntN(len(actions))]()
		time.Sleep(time.Duration(s.rand.IntN(100)) * time.Millisecond)
		// A restart looks at everything afresh, and so would hide a lost event.
		// Hence the cluster is judged between restarts, not just after one.
		switch i % 100 {
		case 25, 50:
			w.RestartCore()
		case 0:
			w.Eventually(s.check)
		}
	}
	w.Proxy().Heal("")
	w.Eventually(s.check)
	// Harming one resource over and over is a fight, so Still does not apply.
	w.xrs.AwaitAll(len(s.xrModels), responsive)
	m := w.Settle()
	time.Sleep(h.Quiet)
	w.AtMost(0, m.Requests())
	w.Must(same("calls at rest", m.Calls(), 0))
	w.Must(s.check())
	w.Must(s.checkKept(history()))
}

func (s *storm) compose(c *h.Call) {
	setting := c.Require("setting", s.Secrets().ByName("setting"))
	if len(setting) == 0 {
		return
	}
	v := c.XR.Str("spec.value") + c.Input.Str("value") + setting[0].Str("metadata.annotations.value")
	c.Compose("keep", s.widgets, "%s", body(s.widgets, v))
	k := s.kinds[c.Input.Int("kindIndex")]
	for i := range c.XR.Int("spec.count") {
		c.Compose(fmt.Sprint(k.Plural, i), k, "%s", body(k, v))
	}
}

// valueIn names the part of an object that holds its value.
func valueIn(k h.Kind) string {
	if k.Kind == "ConfigMap" {
		return "data"
	}
	return "spec"
}

func body(k h.Kind, v string) string { return fmt.Sprintf("%s: {value: %q}", valueIn(k), v) }

func (s *storm) fresh() string {
	s.serial++
	return fmt.Sprint("v", s.serial)
}

func (s *storm) step(i int) string {
	return s.fn.Step("render", h.Input("kindIndex: %d, value: %s", i, s.inputs[i]))
}

func (s *storm) pickXR() (string, *xrModel) {
	names := slices.Sorted(maps.Keys(s.xrModels))
	name := names[s.rand.IntN(len(names))]
	return name, s.xrModels[name]
}

func (s *storm) spec(m *xrModel) string {
	return fmt.Sprintf("spec: {count: %d, value: %s, %s}", m.count, m.value, using(s.Name(fmt.Sprint(m.composition))))
}

func (s *storm) createXR() {
	name, m := "app-"+s.fresh(), &xrModel{composition: s.rand.IntN(2), count: s.rand.IntN(4), value: s.fresh()}
	s.xrModels[name] = m
	s.xrs.Create(name, "%s", s.spec(m))
}

func (s *storm) deleteXR() {
	if name, _ := s.pickXR(); len(s.xrModels) > 4 {
		delete(s.xrModels, name)
		s.xrs.Delete(name)
	}
}

func (s *storm) editXR() {
	name, m := s.pickXR()
	m.count, m.value = s.rand.IntN(4), s.fresh()
	s.xrs.Patch(name, "%s", s.spec(m))
}

func (s *storm) moveXR() {
	name, m := s.pickXR()
	m.composition = 1 - m.composition
	s.xrs.Patch(name, "%s", s.spec(m))
}

func (s *storm) editComposition() {
	i := s.rand.IntN(2)
	s.inputs[i] = s.fresh()
	s.Compositions().Patch(s.Name(fmt.Sprint(i)), "spec: {pipeline: [%s]}", s.step(i))
}

func (s *storm) editSetting() {
	s.setting = s.fresh()
	s.Secrets().Patch("setting", "metadata: {annotations: {value: %s}}", s.setting)
}

// tamper picks a composed resource. It draws the same numbers whatever exists,
// so that the seed fixes the order of actions.
func (s *storm) tamper(do func(h.Kind, h.Object) error) {
	k, n := s.kinds[s.rand.IntN(2)], s.rand.Int()
	if all := k.Live(); len(all) > 0 {
		o := all[n%len(all)]
		if err := do(k, o); err != nil && !strings.Contains(err.Error(), "not found") {
			s.T.Fatal(err)
		}
	}
}

func (s *storm) drift() {
	v := s.fresh()
	s.tamper(func(k h.Kind, o h.Object) error { return k.TryPatch(o.Name(), "%s", body(k, v)) })
}

func (s *storm) unlabel() {
	s.tamper(func(k h.Kind, o h.Object) error {
		return k.TryPatch(o.Name(), "metadata: {labels: {crossplane.io/composite: null}}")
	})
}

func (s *storm) deleteResource() {
	s.tamper(func(k h.Kind, o h.Object) error {
		s.deletedByTest[o.UID()] = true
		k.Delete(o.Name())
		return nil
	})
}

func (s *storm) target() string {
	return []string{"/apps", "/widgets", "/configmaps", "/secrets", "/composition"}[s.rand.IntN(5)]
}

func (s *storm) lag() {
	target := s.target()
	s.Proxy().Lag(target, time.Duration(s.rand.IntN(3))*300*time.Millisecond)
	s.T.Cleanup(func() { s.Proxy().Heal(target) })
}

func (s *storm) cut() { s.Proxy().Cut(s.target()) }

// check compares the cluster with the model.
func (s *storm) check() error {
	got, names := map[string]string{}, map[string][]string{}
	for _, k := range s.kinds {
		for _, o := range k.List() {
			xr := o.Str("metadata.ownerReferences[0].name")
			key := xr + "/" + o.ResourceName()
			switch _, twice := got[key]; {
			case o.Deleting():
				return fmt.Errorf("%s is still being deleted", key)
			case twice:
				return fmt.Errorf("%s exists twice", key)
			case o.Str("metadata.labels[crossplane.io/composite]") != xr:
				return fmt.Errorf("%s lacks its label", key)
			}
			got[key] = o.Str(valueIn(k) + ".value")
			names[xr] = append(names[xr], o.Name())
		}
	}
	var errs []error
	expect := func(key, want string) {
		errs = append(errs, same(key, got[key], want))
		delete(got, key)
	}
	for name, m := range s.xrModels {
		want := m.value + s.inputs[m.composition] + s.setting
		expect(name+"/keep", want)
		for i := range m.count {
			expect(fmt.Sprint(name, "/", s.kinds[m.composition].Plural, i), want)
		}
	}
	errs = append(errs, same("leaked resources", got, map[string]string{}))

	xrs := s.xrs.List()
	errs = append(errs, same("XRs", sorted(field(xrs, "metadata.name")), slices.Sorted(maps.Keys(s.xrModels))))
	for _, xr := range xrs {
		refs := field(xr.List("spec.crossplane.resourceRefs"), "name")
		errs = append(errs, xr.Check(h.Synced), same("refs of "+xr.Name(), sorted(refs), sorted(names[xr.Name()])))
	}
	return errors.Join(errs...)
}

// checkKept finds wrong deletions, which a later repair would hide from check:
// every Composition wants "keep", so only the test may have replaced it.
func (s *storm) checkKept(history []h.Object) error {
	latest := map[string]string{}
	for _, o := range history {
		if o.ResourceName() != "keep" {
			continue
		}
		xr := o.Str("metadata.ownerReferences[0].name")
		if was := latest[xr]; was != "" && was != o.UID() && !s.deletedByTest[was] && s.xrModels[xr] != nil {
			return fmt.Errorf("core replaced the Widget that %s always wanted", xr)
		}
		latest[xr] = o.UID()
	}
	if len(latest) < len(s.xrModels) {
		return fmt.Errorf("saw the Widgets of only %d XRs", len(latest))
	}
	return nil
}
