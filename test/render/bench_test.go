package render

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

// BenchmarkRender50 times whole commands against a function that is running.
func BenchmarkRender50(b *testing.B) {
	// The answer is prepared, so that the function's own time is left out.
	answer := function(func(c *call) {
		for i := range 50 {
			c.widget(fmt.Sprint("w", i), "size: %d, region: eu-west-1, settings: {a: b, c: d}, tags: [{key: team, value: web}, {key: tier, value: gold}]", i)
		}
	}).answer(nil)

	measure := func(b *testing.B, program, arguments string) {
		p := newProject(b, func(c *call) { c.rsp = answer })
		var cpu time.Duration
		for b.Loop() {
			in := p.command(program, arguments)
			if n := strings.Count(in.output(), "\nkind: Widget\n"); n != 50 {
				b.Fatalf("%d resources were printed", n)
			}
			cpu += in.cmd.ProcessState.UserTime() + in.cmd.ProcessState.SystemTime()
		}
		b.ReportMetric(cpu.Seconds()*1000/float64(b.N), "cpu-ms/op")
	}
	b.Run("classic/stillplane", func(b *testing.B) { measure(b, binary, "render FILES") })
	b.Run("classic/crossplane", func(b *testing.B) { measure(b, peer(b, "CROSSPLANE_CLASSIC_CLI"), "render FILES") })
	b.Run("current/stillplane", func(b *testing.B) { measure(b, binary, "composition render FILES") })
	b.Run("current/crossplane", func(b *testing.B) {
		measure(b, peer(b, "CROSSPLANE_CLI"), "composition render FILES --crossplane-binary "+peer(b, "CROSSPLANE_CORE"))
	})
}
