package composite

import (
	"strconv"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stillplane/stillplane/internal/spin"
	"github.com/stillplane/stillplane/internal/watch"
)

// The results of a pass, and of a decision about a composed resource.
const (
	resultSuccess   = "success"
	resultError     = "error"
	resultConflict  = "conflict"
	resultCancelled = "cancelled"

	writeSkipped = "skipped"
	writeCreated = "created"
	writeUpdated = "updated"
	writeDeleted = "deleted"
	writeFailed  = "failed"
)

// Metrics collects from the controllers that are running. Each has a registry
// of its own, so its series go when it stops, even if a successor has started.
type Metrics struct {
	mu      sync.Mutex
	members map[*prometheus.Registry]struct{}
}

// Describe describes nothing, since the members come and go.
func (*Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(ch chan<- prometheus.Metric) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for r := range m.members {
		r.Collect(ch)
	}
}

// A factory makes the metrics of one controller.
type factory struct{ promauto.Factory }

func (m *Metrics) join(labels prometheus.Labels) (f factory, remove func()) {
	r := prometheus.NewRegistry()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.members == nil {
		m.members = map[*prometheus.Registry]struct{}{}
	}
	m.members[r] = struct{}{}
	return factory{promauto.With(prometheus.WrapRegistererWith(labels, r))}, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.members, r)
	}
}

func (f factory) counters(name, help string, labels ...string) *prometheus.CounterVec {
	return f.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

func (f factory) gauges(name, help string, labels ...string) *prometheus.GaugeVec {
	return f.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
}

// kindMetrics are upstream's, which are labelled by XRD.
type kindMetrics struct {
	all    *Metrics
	remove func()

	started, stopped               prometheus.Counter
	watchesStarted, watchesStopped *prometheus.CounterVec
	opens, closes                  prometheus.Counter
	allowed, dropped               prometheus.Counter

	reconciles *prometheus.CounterVec
	errors     prometheus.Counter
	seconds    prometheus.Histogram
	active     prometheus.Gauge
}

const watchDependency = "Dependency"

func (m *Metrics) forKind(xrd string) *kindMetrics {
	f, remove := m.join(prometheus.Labels{"controller": "composite/" + xrd})
	events := f.counters("circuit_breaker_events_total", "Watch events acted on (Allowed) and writes held back by damping (Dropped).", "result")
	k := &kindMetrics{
		all: m, remove: remove,
		started:        f.counters("engine_controllers_started_total", "Controllers started.").WithLabelValues(),
		stopped:        f.counters("engine_controllers_stopped_total", "Controllers stopped.").WithLabelValues(),
		watchesStarted: f.counters("engine_watches_started_total", "Watches that a controller began to use.", "type"),
		watchesStopped: f.counters("engine_watches_stopped_total", "Watches that a controller ceased to use.", "type"),
		opens:          f.counters("circuit_breaker_opens_total", "XRs that began to spin.").WithLabelValues(),
		closes:         f.counters("circuit_breaker_closes_total", "XRs that ceased to spin.").WithLabelValues(),
		allowed:        events.WithLabelValues("Allowed"),
		dropped:        events.WithLabelValues("Dropped"),

		// These join controller-runtime's series, so their help must be the same.
		reconciles: f.counters("controller_runtime_reconcile_total", "Total number of reconciliations per controller", "result"),
		errors:     f.counters("controller_runtime_reconcile_errors_total", "Total number of reconciliation errors per controller").WithLabelValues(),
		seconds:    f.NewHistogram(prometheus.HistogramOpts{Name: "controller_runtime_reconcile_time_seconds", Help: "Length of time per reconciliation per controller"}),
		active:     f.gauges("controller_runtime_active_workers", "Number of currently used workers per controller").WithLabelValues(),
	}
	k.watchesStarted.WithLabelValues("CompositeResource").Inc()
	k.watchesStarted.WithLabelValues("CompositionRevision").Inc()
	return k
}

func (k *kindMetrics) circuit(wasOpen, isOpen bool) {
	switch {
	case isOpen && !wasOpen:
		k.opens.Inc()
	case wasOpen && !isOpen:
		k.closes.Inc()
	}
}

// pairMetrics are ours, which are labelled by XR kind and Composition.
type pairMetrics struct {
	kind  *kindMetrics
	leave func()

	xrs                    prometheus.Gauge
	passes, writes         *prometheus.CounterVec
	repairs                prometheus.Counter
	deltas                 *prometheus.HistogramVec
	episodes, heldWrites   *prometheus.CounterVec
	spinning, watchedKinds *prometheus.GaugeVec

	mu sync.Mutex
	// users counts the XRs that watch each kind.
	users map[schema.GroupKind]int
}

func (k *kindMetrics) forPair(kind schema.GroupKind, composition string, depth func() int) *pairMetrics {
	k.started.Inc()
	f, leave := k.all.join(prometheus.Labels{"xr_kind": kind.String(), "composition": composition})
	f.NewGaugeFunc(prometheus.GaugeOpts{Name: "stillplane_pair_queue_depth", Help: "XRs waiting for a pass."}, func() float64 { return float64(depth()) })
	var bounds []float64
	for _, floor := range spin.Floors[1:] {
		bounds = append(bounds, float64(floor-1))
	}
	return &pairMetrics{
		kind: k, leave: leave, users: map[schema.GroupKind]int{},
		xrs:          f.gauges("stillplane_pair_xrs", "XRs that use the Composition.").WithLabelValues(),
		watchedKinds: f.gauges("stillplane_pair_watches", "1 for each kind that the pair's XRs compose or require.", "kind"),
		passes:       f.counters("stillplane_passes_total", "Passes over XRs.", "result"),
		writes:       f.counters("stillplane_writes_total", "Writes to composed resources, sent or skipped.", "result"),
		repairs:      f.counters("stillplane_audit_repairs_total", "Writes that only an audit found to be needed.").WithLabelValues(),
		episodes:     f.counters("stillplane_spin_episodes_total", "Episodes of spin that have begun.", "cause"),
		spinning:     f.gauges("stillplane_spin_active", "Episodes of spin under way.", "cause"),
		heldWrites:   f.counters("stillplane_held_writes_total", "Times that damping kept a write back.", "cause"),
		deltas: f.NewHistogramVec(prometheus.HistogramOpts{
			Name: "stillplane_generation_delta", Help: "How far an object's generation moved from one pass to the next.", Buckets: bounds,
		}, []string{"explained"}),
	}
}

func (p *pairMetrics) remove() {
	p.kind.stopped.Inc()
	p.leave()
}

func (p *pairMetrics) passed(result string, took time.Duration) {
	p.passes.WithLabelValues(result).Inc()
	p.kind.seconds.Observe(took.Seconds())
	switch result {
	case resultError:
		p.kind.errors.Inc()
	case resultConflict, resultCancelled:
		result = "requeue"
	}
	p.kind.reconciles.WithLabelValues(result).Inc()
}

func (p *pairMetrics) wrote(result string) { p.writes.WithLabelValues(result).Inc() }

func (p *pairMetrics) began(cause spin.Cause) { p.episodes.WithLabelValues(string(cause)).Inc() }

func (p *pairMetrics) held(cause spin.Cause) {
	p.heldWrites.WithLabelValues(string(cause)).Inc()
	p.kind.dropped.Inc()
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
		p.spinning.WithLabelValues(string(e.Cause)).Add(float64(by))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, key := range g.keys {
		kind := key.GVK.GroupKind()
		switch p.users[kind] += by; {
		case p.users[kind] == 0:
			delete(p.users, kind)
			p.watchedKinds.DeleteLabelValues(kind.String())
			p.kind.watchesStopped.WithLabelValues(watchDependency).Inc()
		case p.users[kind] == 1 && by > 0:
			p.watchedKinds.WithLabelValues(kind.String()).Set(1)
			p.kind.watchesStarted.WithLabelValues(watchDependency).Inc()
		}
	}
}
