package claim

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// The results of a pass, as controller-runtime names them.
const (
	resultSuccess = "success"
	resultError   = "error"
	resultRequeue = "requeue"
)

const labelController = "controller"

// Metrics are those of all claim controllers. They add series to families that
// other controllers have too, whose help they must therefore repeat.
type Metrics struct {
	all []*prometheus.MetricVec

	started, watches, reconciles, errors, opens, closes, events *prometheus.CounterVec

	seconds *prometheus.HistogramVec
	active  *prometheus.GaugeVec
}

// NewMetrics returns a collector with no series.
func NewMetrics() *Metrics {
	by := []string{labelController}
	m := &Metrics{
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: "controller_runtime_reconcile_time_seconds", Help: "Length of time per reconciliation per controller"}, by),
		active:  prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "controller_runtime_active_workers", Help: "Number of currently used workers per controller"}, by),
	}
	m.all = append(m.all, m.seconds.MetricVec, m.active.MetricVec)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		c := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, append([]string{labelController}, labels...))
		m.all = append(m.all, c.MetricVec)
		return c
	}
	m.started = counter("engine_controllers_started_total", "Controllers started.")
	m.watches = counter("engine_watches_started_total", "Watches that a controller began to use.", "type")
	m.reconciles = counter("controller_runtime_reconcile_total", "Total number of reconciliations per controller", "result")
	m.errors = counter("controller_runtime_reconcile_errors_total", "Total number of reconciliation errors per controller")
	m.opens = counter("circuit_breaker_opens_total", "XRs that began to spin.")
	m.closes = counter("circuit_breaker_closes_total", "XRs that ceased to spin.")
	m.events = counter("circuit_breaker_events_total", "Watch events acted on (Allowed) and writes held back by damping (Dropped).", "result")
	return m
}

// Describe describes nothing, or the registry would refuse the shared families.
func (*Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(ch chan<- prometheus.Metric) {
	for _, vec := range m.all {
		vec.Collect(ch)
	}
}

// series are one controller's share of the Metrics.
type series struct {
	of         *Metrics
	controller string

	active                 prometheus.Gauge
	opens, closes, dropped prometheus.Counter
}

func (m *Metrics) add(controller string) *series {
	m.started.WithLabelValues(controller).Inc()
	m.watches.WithLabelValues(controller, "Claim").Inc()
	m.watches.WithLabelValues(controller, "CompositeResource").Inc()
	m.errors.WithLabelValues(controller)
	return &series{
		of: m, controller: controller, active: m.active.WithLabelValues(controller),
		opens: m.opens.WithLabelValues(controller), closes: m.closes.WithLabelValues(controller), dropped: m.events.WithLabelValues(controller, "Dropped"),
	}
}

func (s *series) passed(result string, took time.Duration) {
	s.of.reconciles.WithLabelValues(s.controller, result).Inc()
	s.of.seconds.WithLabelValues(s.controller).Observe(took.Seconds())
	if result == resultError {
		s.of.errors.WithLabelValues(s.controller).Inc()
	}
}

func (s *series) remove() {
	for _, vec := range s.of.all {
		vec.DeletePartialMatch(prometheus.Labels{labelController: s.controller})
	}
}
