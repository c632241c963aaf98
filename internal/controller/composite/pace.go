package composite

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
)

// The TTL policies, for --function-ttl and AnnotationFunctionTTL.
const (
	ttlExplicit = "explicit"
	ttlAlways   = "always"
	ttlNever    = "never"
)

// AnnotationFunctionTTL on a Composition overrides --function-ttl.
const AnnotationFunctionTTL = "crossplane.io/function-ttl"

// sdkTTL is what the function SDKs put on every response, asked or not.
const sdkTTL = time.Minute

// A pacer remembers what decides when a settled XR runs again.
type pacer struct {
	// output is a digest of the last plan.
	output uint64
	// readsOutside is set once an audit has seen the pipeline change its mind.
	readsOutside bool
}

func (p *pass) ttlPolicy() string {
	annotations := p.selection.Revision.Annotations
	if c := p.selection.Composition; c != nil {
		annotations = c.Annotations
	}
	return cmp.Or(annotations[AnnotationFunctionTTL], p.FunctionTTL)
}

// interval is the time to the next pass that a user has asked for, or zero.
func (p *pass) interval() time.Duration {
	var least time.Duration
	consider := func(d time.Duration) {
		if d > 0 && (least == 0 || d < least) {
			least = d
		}
	}
	if d, ok := meta.GetPollInterval(p.live); ok {
		consider(d)
	}
	policy := p.ttlPolicy()
	for _, s := range p.plan.Steps {
		if policy != ttlNever && (s.TTL != sdkTTL || policy == ttlAlways || p.memory.readsOutside) {
			consider(s.TTL - p.pipeline.Age(s.Name))
		}
	}
	if least == 0 {
		return 0
	}
	return max(least, p.MinPollInterval)
}

func (p *pass) isAudit() bool {
	r := p.rung
	return r[alarmAudit] && !p.changed && !p.overtaken && !p.memory.followUp && !r[alarmRetry] && !r[alarmTTL] && !r[alarmDamping]
}

// audit compares the plan with the last one. It is called for every plan.
func (p *pass) audit() {
	// What an event is already on its way to explain is no finding.
	p.overtaken = p.overtaken || p.isAudit() && p.deps.Dirty()
	output := apply.Hash(p.plan.Composite["status"])
	for _, r := range p.plan.Resources {
		output = apply.Mix(output, apply.Hash([]any{r.Object.Object, int64(r.Ready)}))
	}
	m, policy := &p.memory.pacer, p.ttlPolicy()
	if policy != ttlExplicit && policy != ttlAlways && policy != ttlNever {
		p.warn("FunctionTTL", fmt.Sprintf("The Composition's annotation %s is %q, which is taken as %s; use %s, %s or %s",
			AnnotationFunctionTTL, policy, ttlExplicit, ttlExplicit, ttlAlways, ttlNever))
	}
	if p.isAudit() && output != m.output && !m.readsOutside && policy != ttlAlways && policy != ttlNever {
		m.readsOutside = true
		p.warn("FunctionTTL", fmt.Sprintf("The pipeline answered differently to unchanged inputs, so it reads outside state, and its TTL is now honoured. "+
			"To make that so from the start, annotate the Composition with %s: %s", AnnotationFunctionTTL, ttlAlways))
	}
	m.output = output
}

// pace sets the alarms after a pass that succeeded.
func (p *pass) pace(now time.Time) {
	if p.isAudit() {
		p.pair.metrics.repairs.Add(float64(p.writes.Load()))
	}
	// The jitter is all early: what a TTL guards may have expired after it.
	if d := p.interval(); d > 0 {
		p.next[alarmTTL] = now.Add(max(d-rand.N(d/10+1), p.MinPollInterval))
	}
	if d := p.SyncInterval; d > 0 {
		p.next[alarmAudit] = now.Add(d + rand.N(d))
	}
}

// awaited returns the unready resources of which a report is to be expected.
func (p *pass) awaited() map[types.UID]bool {
	var uids map[types.UID]bool
	for _, t := range p.tasks {
		o := cmp.Or(t.result, t.live)
		if o == nil || t.Ready == fnv1.Ready_READY_TRUE || !t.informer.Mapping().HasStatus || allTrue(apply.Conditions(o)) {
			continue
		}
		if uids == nil {
			uids = map[types.UID]bool{}
		}
		uids[o.GetUID()] = true
	}
	return uids
}
