package spin

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stillplane/stillplane/apis/apiextensions/v1alpha1"
)

func TestCompileErrorsHaveAPosition(t *testing.T) {
	for want, s := range map[string]spec{
		"spec.when, at 1:13: Syntax error":                  {When: "spin.level >"},
		"spec.when, at 2:7: undefined field 'levle'":        {When: "true &&\n  spin.levle > 1"},
		"spec.match, at 1:3: undefined field 'spec'":        {Match: "xr.spec.size > 1"},
		"spec.match, at 1:1: undeclared reference to 'obj'": {Match: "obj.kind == 'A'"},
		"spec.match, at 1:1: the result must be a bool":     {Match: "xr.name"},
		"spec.delay, at 1:1: the result must be a":          {Delay: "'soon'"},
		"spec.delay, at 1:8: found no matching overload":    {Delay: "backoff(1, 2, 3)"},
	} {
		if p, err := Compile(&v1alpha1.DampingPolicy{Spec: s}); p != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestPolicyThatFailsLeavesItToTheNext(t *testing.T) {
	costly := strings.Repeat("[0, 1, 2, 3, 4, 5, 6, 7, 8, 9].all(x, ", 7) + "spin.level >= 0" + strings.Repeat(")", 7)
	for want, s := range map[string]spec{
		"spec.when, at 1:3: division by zero":         {When: "1 / (spin.level * 0) > 0"},
		"spec.match, at 1:10: no such key: team":      {Match: "xr.labels['team'] == 'a'"},
		"spec.when, at 1:12: atLeast needs":           {When: "[1].atLeast(1) > 0"},
		"spec.delay, at 1:9: type conversion error":   {Delay: "duration(xr.name)"},
		"spec.when, at 1:1: operation cancelled: act": {When: costly},
	} {
		w := contested(t, time.Second)
		s.Action = v1alpha1.ActionObserve
		w.policy("bad", s)
		w.run(time.Minute)
		if err := w.policies.Get("bad").Failure(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if d := w.damped(); d.Policy != BuiltInName || !slices.Equal(w.failed, []string{"bad"}) {
			t.Errorf("%s: got %v, and was told of %v", want, d, w.failed)
		}
	}
}

func TestExpressionsSeeTheEvidence(t *testing.T) {
	for _, when := range []string{
		"xr.name == 'app-xr' && xr.key == '' && !('team' in xr.labels) && composition.name == 'main'",
		"resource.kind == 'Widget' && resource.name == 'app-r' && resource.key == 'r'",
		"spin.cause == 'Fight' && spin.fields == ['spec.a'] && spin.managers == ['rival'] && spin.level == 0",
		"spin.streak == 7 && spin.histogram[2] == 7 && spin.histogram.atLeast(3) == 0 && spin.explained.atLeast(0) == 0",
		"spin.rate > 2 && sets.contains(spin.fields, ['spec.a']) && resource.kind.lowerAscii() == 'widget'",
	} {
		w := contested(t, time.Second)
		w.policy("p", spec{When: when})
		w.run(time.Minute)
		if len(w.begun) != 1 || w.begun[0].Policy != "p" {
			t.Errorf("%s: got %v, failure %v", when, w.begun, w.policies.Get("p").Failure())
		}
	}
}

func TestDelayIsClamped(t *testing.T) {
	for delay, want := range map[string]time.Duration{
		"duration('-1h')":                             minDelay,
		"duration('0s')":                              minDelay,
		"duration('90s')":                             90 * time.Second,
		"duration('100000h')":                         maxDelay,
		"backoff(duration('2s'), duration('1h'), 2)":  32 * time.Second,
		"backoff(duration('2s'), duration('1h'), -1)": 2 * time.Second,
		"backoff(duration('2s'), duration('2500000h'), 9223372036854775807)": maxDelay,
		"backoff(duration('-2s'), duration('1h'), 9223372036854775807)":      minDelay,
	} {
		w := contested(t, time.Millisecond)
		w.policy("p", spec{Delay: delay})
		w.run(time.Second / 2)
		if got := w.due.Sub(w.writes["r"][3]) - gather; got != want {
			t.Errorf("%s holds for %s, want %s", delay, got, want)
		}
	}
}

func TestWindowBoundsTheEvidence(t *testing.T) {
	for window, want := range map[time.Duration]int{0: 0, time.Minute: 0, 10 * time.Minute: 1, math.MaxInt64: 1} {
		w := contested(t, time.Minute)
		w.policy("p", spec{When: "spin.histogram.atLeast(2) >= 5", Window: &metav1.Duration{Duration: window}})
		if w.run(30 * time.Minute); len(w.begun) != want {
			t.Errorf("a window of %s gave %d episodes, want %d", window, len(w.begun), want)
		}
	}
}

func TestHighestMatchingPolicyDecides(t *testing.T) {
	for want, policies := range map[string]map[string]spec{
		"high":      {"high": {Priority: 2}, "a": {Priority: 1}},
		"a":         {"b": {}, "a": {}},
		"low":       {"other": {Priority: 2, Match: "resource.kind == 'Other'"}, "low": {Priority: -5}},
		BuiltInName: {"other": {Match: "spin.cause == 'Runaway'", When: "false"}},
	} {
		w := contested(t, time.Second)
		for name, s := range policies {
			w.policy(name, s)
		}
		if w.run(time.Minute); w.damped().Policy != want {
			t.Errorf("got %v, want policy %s", w.damped(), want)
		}
	}
}
