package composite

import (
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stillplane/stillplane/internal/metrics"
	"github.com/stillplane/stillplane/internal/spin"
	"github.com/stillplane/stillplane/internal/watch"
)

// The results of a pass, and of a decision about a composed resource.
const (
	resultSuccess   = metrics.ResultSuccess
	resultError     = metrics.ResultError
	resultConflict  = "conflict"
	resultCancelled = "cancelled"

	writeSkipped = "skipped"
	writeCreated = "created"
	writeUpdated = "updated"
	writeDeleted = "deleted"
	writeFailed  = "failed"
)

const watchDependency = "Dependency"

// pairMetrics are ours, which are labelled by XR kind and Composition.
type pairMetrics struct {
	kind  *metrics.Controller
	leave func()

	xrs            prometheus.Gauge
	passes, writes *prometheus.CounterVec
	repairs        prometheus.Counter
	deltas         *prometheus.HistogramVec
	spin           metrics.Spin
	watchedKinds   *prometheus.GaugeVec

	mu sync.Mutex
	// users counts the XRs that watch each kind.
	users map[schema.GroupKind]int
}

func (k *Kind) newPairMetrics(composition string, depth func() int) *pairMetrics {
	k.metrics.Started.Inc()
	f := k.engine.Metrics.Join(prometheus.Labels{"xr_kind": k.GVK.GroupKind().String(), "composition": composition})
	f.NewGaugeFunc(prometheus.GaugeOpts{Name: "stillplane_pair_queue_depth", Help: "XRs waiting for a pass."}, func() float64 { return float64(depth()) })
	var bounds []float64
	for _, floor := range spin.Floors[1:] {
		bounds = append(bounds, float64(floor-1))
	}
	return &pairMetrics{
		kind: k.metrics, leave: f.Remove, spin: f.Spin(), users: map[schema.GroupKind]int{},
		xrs:          f.Gauges("stillplane_pair_xrs", "XRs that use the Composition.").WithLabelValues(),
		watchedKinds: f.Gauges("stillplane_pair_watches", "1 for each kind that the pair's XRs compose or require.", "kind"),
		passes:       f.Counters("stillplane_passes_total", "Passes over XRs.", "result"),
		writes:       f.Counters("stillplane_writes_total", "Writes to composed resources, sent or skipped.", "result"),
		repairs:      f.Counters("stillplane_audit_repairs_total", "Writes that only an audit found to be needed.").WithLabelValues(),
		deltas: f.NewHistogramVec(prometheus.HistogramOpts{
			Name: "stillplane_generation_delta", Help: "How far an object's generation moved from one pass to the next.", Buckets: bounds,
		}, []string{"explained"}),
	}
}

func (p *pairMetrics) remove() {
	p.kind.Stopped.Inc()
	p.leave()
}

func (p *pairMetrics) passed(result string, took time.Duration) {
	p.passes.WithLabelValues(result).Inc()
	if result == resultConflict || result == resultCancelled {
		result = metrics.ResultRequeue
	}
	p.kind.Passed(result, took)
}

func (p *pairMetrics) wrote(result string) { p.writes.WithLabelValues(result).Inc() }

func (p *pairMetrics) began(cause spin.Cause) { p.spin.Episodes.WithLabelValues(string(cause)).Inc() }

func (p *pairMetrics) held(cause spin.Cause) {
	p.spin.Held.WithLabelValues(string(cause)).Inc()
	p.kind.Dropped.Inc()
}

func (p *pairMetrics) sample(delta int64, explained bool) {
	p.deltas.WithLabelValues(strconv.FormatBool(explained)).Observe(float64(delta))
}

// gauges are one XR's share of its pair's gauges.
type gauges struct {
	pair     *pairMetrics
	keys     []watch.Key
	episodes []spin.Record
}

// set replaces the share. The new one counts first, so no watch seems to stop.
func (g *gauges) set(pair *pairMetrics, keys []watch.Key, episodes []spin.Record) {
	next := gauges{pair, keys, episodes}
	next.add(+1)
	g.add(-1)
	*g = next
}

func (g gauges) add(by int) {
	p := g.pair
	if p == nil {
		return
	}
	for _, e := range g.episodes {
		p.spin.Active.WithLabelValues(string(e.Cause)).Add(float64(by))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, key := range g.keys {
		kind := key.GVK.GroupKind()
		switch p.users[kind] += by; {
		case p.users[kind] == 0:
			delete(p.users, kind)
			p.watchedKinds.DeleteLabelValues(kind.String())
			p.kind.WatchesStopped.WithLabelValues(watchDependency).Inc()
		case p.users[kind] == 1 && by > 0:
			p.watchedKinds.WithLabelValues(kind.String()).Set(1)
			p.kind.WatchesStarted.WithLabelValues(watchDependency).Inc()
		}
	}
}
