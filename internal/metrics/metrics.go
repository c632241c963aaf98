// Package metrics serves the series of controllers that come and go.
package metrics

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// The results of a pass, as controller-runtime names them.
const (
	ResultSuccess = "success"
	ResultError   = "error"
	ResultRequeue = "requeue"
)

// A Set collects from the controllers that are running. Each has a registry of
// its own, so its series go when it stops, even if a successor has started.
type Set struct {
	members sync.Map
}

// Describe describes nothing, since the members come and go.
func (*Set) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (s *Set) Collect(ch chan<- prometheus.Metric) {
	s.members.Range(func(member, _ any) bool {
		if r, ok := member.(*prometheus.Registry); ok {
			r.Collect(ch)
		}
		return true
	})
}

// A Member makes metrics that share some labels, until it is removed.
type Member struct {
	promauto.Factory
	Remove func()
}

// Join adds a member.
func (s *Set) Join(labels prometheus.Labels) Member {
	r := prometheus.NewRegistry()
	s.members.Store(r, nil)
	return Member{Factory: promauto.With(prometheus.WrapRegistererWith(labels, r)), Remove: func() { s.members.Delete(r) }}
}

// Counters makes a family of counters.
func (m Member) Counters(name, help string, labels ...string) *prometheus.CounterVec {
	return m.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
}

// Gauges makes a family of gauges.
func (m Member) Gauges(name, help string, labels ...string) *prometheus.GaugeVec {
	return m.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, labels)
}

// A Controller has the metrics that Crossplane labels by controller.
type Controller struct {
	Member

	Started, Stopped               prometheus.Counter
	WatchesStarted, WatchesStopped *prometheus.CounterVec
	Opens, Closes                  prometheus.Counter
	Allowed, Dropped               prometheus.Counter
	Active                         prometheus.Gauge

	reconciles *prometheus.CounterVec
	errors     prometheus.Counter
	seconds    prometheus.Histogram
}

// Controller adds the named controller, which starts with watches of the given types.
func (s *Set) Controller(name string, watches ...string) *Controller {
	m := s.Join(prometheus.Labels{"controller": name})
	events := m.Counters("circuit_breaker_events_total", "Watch events acted on (Allowed) and writes held back by damping (Dropped).", "result")
	c := &Controller{
		Member:         m,
		Started:        m.Counters("engine_controllers_started_total", "Controllers started.").WithLabelValues(),
		Stopped:        m.Counters("engine_controllers_stopped_total", "Controllers stopped.").WithLabelValues(),
		WatchesStarted: m.Counters("engine_watches_started_total", "Watches that a controller began to use.", "type"),
		WatchesStopped: m.Counters("engine_watches_stopped_total", "Watches that a controller ceased to use.", "type"),
		Opens:          m.Counters("circuit_breaker_opens_total", "XRs and claims that began to spin.").WithLabelValues(),
		Closes:         m.Counters("circuit_breaker_closes_total", "XRs and claims that ceased to spin.").WithLabelValues(),
		Allowed:        events.WithLabelValues("Allowed"),
		Dropped:        events.WithLabelValues("Dropped"),

		// These join controller-runtime's series, so their help must be the same.
		reconciles: m.Counters("controller_runtime_reconcile_total", "Total number of reconciliations per controller", "result"),
		errors:     m.Counters("controller_runtime_reconcile_errors_total", "Total number of reconciliation errors per controller").WithLabelValues(),
		seconds:    m.NewHistogram(prometheus.HistogramOpts{Name: "controller_runtime_reconcile_time_seconds", Help: "Length of time per reconciliation per controller"}),
		Active:     m.Gauges("controller_runtime_active_workers", "Number of currently used workers per controller").WithLabelValues(),
	}
	for _, w := range watches {
		c.WatchesStarted.WithLabelValues(w).Inc()
	}
	return c
}

// Passed counts one pass.
func (c *Controller) Passed(result string, took time.Duration) {
	c.reconciles.WithLabelValues(result).Inc()
	c.seconds.Observe(took.Seconds())
	if result == ResultError {
		c.errors.Inc()
	}
}
