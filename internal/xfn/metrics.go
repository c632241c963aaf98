package xfn

import (
	"slices"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/status"
)

// Metrics counts and times function calls, under upstream's names.
type Metrics struct {
	requests  *prometheus.CounterVec
	responses *prometheus.CounterVec
	seconds   *prometheus.HistogramVec
}

// NewMetrics registers the metrics.
func NewMetrics(r prometheus.Registerer) *Metrics {
	call := []string{"function_name", "function_package", "grpc_target", "grpc_method"}
	outcome := slices.Concat(call, []string{"grpc_code", "result_severity"})
	f := promauto.With(r)
	return &Metrics{
		requests:  f.NewCounterVec(prometheus.CounterOpts{Name: "function_run_function_request_total", Help: "Calls made to functions."}, call),
		responses: f.NewCounterVec(prometheus.CounterOpts{Name: "function_run_function_response_total", Help: "Function calls that have ended."}, outcome),
		seconds:   f.NewHistogramVec(prometheus.HistogramOpts{Name: "function_run_function_seconds", Help: "How long function calls took."}, outcome),
	}
}

func (m *Metrics) begin(t Target, method string) (done func(*fnv1.RunFunctionResponse, error)) {
	if m == nil {
		return func(*fnv1.RunFunctionResponse, error) {}
	}
	labels := []string{t.Name, t.Package, t.Endpoint, method}
	m.requests.WithLabelValues(labels...).Inc()
	began := time.Now()
	return func(rsp *fnv1.RunFunctionResponse, err error) {
		severity := "Normal"
		if has(rsp, fnv1.Severity_SEVERITY_FATAL) {
			severity = "Fatal"
		} else if has(rsp, fnv1.Severity_SEVERITY_WARNING) {
			severity = "Warning"
		}
		labels = append(labels, status.Code(err).String(), severity)
		m.responses.WithLabelValues(labels...).Inc()
		m.seconds.WithLabelValues(labels...).Observe(time.Since(began).Seconds())
	}
}

func (m *Metrics) forget(function string) {
	if m == nil {
		return
	}
	l := prometheus.Labels{"function_name": function}
	m.requests.DeletePartialMatch(l)
	m.responses.DeletePartialMatch(l)
	m.seconds.DeletePartialMatch(l)
}

func has(rsp *fnv1.RunFunctionResponse, s fnv1.Severity) bool {
	return slices.ContainsFunc(rsp.GetResults(), func(r *fnv1.Result) bool { return r.GetSeverity() == s })
}

type cacheMetrics struct {
	hits, misses, errors, writes, deletes, bytesWritten, bytesDeleted *prometheus.CounterVec
	readSeconds, writeSeconds                                         *prometheus.HistogramVec
}

func newCacheMetrics(r prometheus.Registerer) cacheMetrics {
	const prefix = "function_run_function_response_cache_"
	f, labels := promauto.With(r), []string{"function_name"}
	counter := func(name, help string) *prometheus.CounterVec {
		return f.NewCounterVec(prometheus.CounterOpts{Name: prefix + name + "_total", Help: help}, labels)
	}
	histogram := func(name, help string) *prometheus.HistogramVec {
		return f.NewHistogramVec(prometheus.HistogramOpts{Name: prefix + name + "_seconds", Help: help}, labels)
	}
	return cacheMetrics{
		hits:         counter("hits", "Steps answered from the cache."),
		misses:       counter("misses", "Steps that the cache could not answer."),
		errors:       counter("errors", "Cache files that could not be read, written or deleted."),
		writes:       counter("writes", "Responses stored."),
		deletes:      counter("deletes", "Expired or corrupt files deleted."),
		bytesWritten: counter("bytes_written", "Size of the files stored."),
		bytesDeleted: counter("bytes_deleted", "Size of the files deleted."),
		readSeconds:  histogram("read", "How long it took to look for a response."),
		writeSeconds: histogram("write", "How long it took to store a response."),
	}
}
