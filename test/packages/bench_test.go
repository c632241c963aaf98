package packages

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

// largeKind returns a CRD of about 10 KB, in the block style that generators write.
func largeKind(k h.Kind) string {
	var b strings.Builder
	fmt.Fprintf(&b, "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata:\n  name: %s\nspec:\n  group: %s\n  scope: Cluster\n", k.CRDName(), k.Group())
	fmt.Fprintf(&b, "  names:\n    kind: %s\n    plural: %s\n  versions:\n  - name: v1\n    served: true\n    storage: true\n", k.Kind, k.Plural)
	b.WriteString("    schema:\n      openAPIV3Schema:\n        type: object\n        properties:\n")
	for _, part := range []string{"spec", "status"} {
		fmt.Fprintf(&b, "          %s:\n            type: object\n            properties:\n", part)
		for i := range 25 {
			fmt.Fprintf(&b, "              field%d:\n                type: string\n                description: %s\n", i, strings.Repeat("What the field is for. ", 5))
		}
	}
	return b.String()
}

// BenchmarkThousandCRDs installs one provider, and ends when all its kinds are
// served. Run it with -benchtime=1x; it takes Crossplane's binary too.
func BenchmarkThousandCRDs(b *testing.B) {
	const n = 1000
	bench := h.Suite{Direct: true, NoWebhooks: true, Environ: suite.Environ}
	b.Cleanup(func() {
		if err := bench.Stop(); err != nil {
			b.Error(err)
		}
	})
	w := newWorld(bench.Alone(b))
	w.accounts.Create("crossplane", "")
	w.Must(os.MkdirAll(filepath.Join(w.Dir(), "xpkg"), 0o750)) // Crossplane expects it mounted.
	documents := []string{w.about("Provider")}
	for i := range n {
		documents = append(documents, largeKind(w.Kind(fmt.Sprintf("g%d.%s/v1", i/20, w.group), fmt.Sprintf("K%dThing", i)).In("")))
	}
	image := w.Push("provider:v1.0.0", documents...)

	var established atomic.Int64
	seen := map[string]bool{}
	w.mrds.OnChange(func(mrd h.Object) {
		if !seen[mrd.Name()] && mrd.Is(h.Cond("Established", "True")) {
			seen[mrd.Name()] = true
			established.Add(1)
		}
	})
	meter, cpu := w.Settle(), w.Metrics().Sum("process_cpu_seconds_total")
	b.ResetTimer()
	w.providers.Create(w.ID, "spec: {package: %q}", image)
	w.Within(20*time.Minute, func() error {
		if got := established.Load(); got < n {
			return fmt.Errorf("%d of %d kinds are served", got, n)
		}
		return w.providers.Get(w.ID).Check(h.Cond("Installed", "True"))
	})
	b.StopTimer()

	b.ReportMetric(0, "ns/op")
	b.ReportMetric(b.Elapsed().Seconds(), "s")
	b.ReportMetric(w.Metrics().Sum("process_cpu_seconds_total")-cpu, "cpu-s")
	b.ReportMetric(float64(len(meter.Writes())), "writes")
	b.ReportMetric(w.peakMiB(), "peak-MiB")
	b.ReportMetric(w.HeapMiB(), "heap-MiB")
}

// peakMiB returns the most memory that core has had resident.
func (w *world) peakMiB() float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", w.Core().PID()))
	w.Must(err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	kib, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	w.Must(err)
	return kib / 1024
}
