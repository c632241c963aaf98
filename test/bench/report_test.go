package bench

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// publish prints the table, and draws the chart in the file $CHART.
func publish(s samples) error {
	if len(s) == 0 {
		return nil
	}
	fmt.Print("\n", table(s, rows()))
	if path := os.Getenv("CHART"); path != "" {
		return os.WriteFile(path, []byte(chart(s, rows())), 0o600)
	}
	return nil
}

func table(s samples, rows []row) string {
	var b strings.Builder
	b.WriteString("| Workload | Figure | Stillplane | Upstream | Ratio | Target | |\n|---|---|--:|--:|--:|---|---|\n")
	for _, r := range rows {
		if s[r.figure] == nil {
			continue
		}
		ratio := ""
		if v := s.ratio(r); !math.IsNaN(v) {
			ratio = strconv.FormatFloat(v, 'f', 2, 64)
		}
		fmt.Fprintf(&b, "| %s | %s | %s | %s | %s | %s | %s |\n",
			r.title, r.label, s.cell(r, ours), s.cell(r, upstream), ratio, r.target.text, r.target.verdict(s, r.figure))
	}
	return b.String()
}

// answer reports whether a row's figure is a yes or a no.
func (r row) answer() bool { return r.target.text == yes.text || r.target.text == no.text }

// ratio is NaN where dividing would say nothing.
func (s samples) ratio(r row) float64 {
	a, b := s.median(r.figure, ours), s.median(r.figure, upstream)
	if r.answer() || b <= 0 || a == never || b == never {
		return math.NaN()
	}
	return a / b
}

// cell gives the median, and the range if the runs differed.
func (s samples) cell(r row, side string) string {
	all := s[r.figure][side]
	if len(all) == 0 {
		return ""
	}
	show := number
	if r.answer() {
		show = func(v float64) string { return map[bool]string{true: yes.text, false: no.text}[v > 0] }
	}
	if least, most := show(slices.Min(all)), show(slices.Max(all)); least != most {
		return fmt.Sprintf("%s (%s to %s)", show(median(all)), least, most)
	}
	return show(all[0])
}

func number(v float64) string {
	switch {
	case v == never:
		return "never"
	case math.Abs(v) < 20:
		return strings.TrimSuffix(strconv.FormatFloat(v, 'f', 1, 64), ".0")
	}
	digits := strconv.FormatFloat(math.Abs(v), 'f', 0, 64)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return map[bool]string{true: "-"}[v < 0] + digits
}

// chart draws, as SVG, each of our figures as a share of upstream's.
func chart(s samples, rows []row) string {
	const left, width, step, top = 300.0, 360.0, 20, 44
	var bars strings.Builder
	y, title := top, ""
	for _, r := range rows {
		title = cmp.Or(r.title, title)
		ratio := s.ratio(r)
		if math.IsNaN(ratio) {
			continue
		}
		bar := width * min(max(ratio, 0), 1)
		fmt.Fprintf(&bars, `<text x="%g" y="%d" text-anchor="end">%s: %s</text>`, left-8, y+11, title, r.label)
		fmt.Fprintf(&bars, `<rect x="%g" y="%d" width="%g" height="14" fill="#d8dee4"/>`, left, y, width)
		fmt.Fprintf(&bars, `<rect x="%g" y="%d" width="%.1f" height="14" fill="#0969da"/>`, left, y, bar)
		fmt.Fprintf(&bars, `<text x="%g" y="%d">%s against %s</text>`+"\n",
			left+width+8, y+11, number(s.median(r.figure, ours)), number(s.median(r.figure, upstream)))
		y += step
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="820" height="%d" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="%g" y="26" font-weight="bold">Stillplane (blue) as a share of upstream (grey). Shorter is better.</text>
%s</svg>
`, y+12, left, bars.String())
}

func TestTableJudgesMediansAgainstTargets(t *testing.T) {
	for name, tc := range map[string]struct {
		target       target
		ours, theirs []float64
		want         string
	}{
		"RatioMet":        {half, []float64{9, 1, 2}, []float64{4}, "| 2 (1 to 9) | 4 | 0.50 | ≤ 1/2 | met |"},
		"RatioMissed":     {half, []float64{2100}, []float64{4000}, "| 2,100 | 4,000 | 0.53 | ≤ 1/2 | **missed** |"},
		"RatioOfNothing":  {half, []float64{2}, nil, "| 2 |  |  | ≤ 1/2 |  |"},
		"BothNever":       {half, []float64{never}, []float64{never}, "| never | never |  | ≤ 1/2 | **missed** |"},
		"UpstreamIsNever": {inSecond, []float64{1.25}, []float64{never}, "| 1.2 | never |  | ≤ 1,000 | met |"},
		"Yes":             {yes, []float64{1}, []float64{0}, "| yes | no |  | yes | met |"},
		"NotYes":          {yes, []float64{0, 0, 1}, nil, "| no (no to yes) |  |  | yes | **missed** |"},
	} {
		t.Run(name, func(t *testing.T) {
			f := figure{"w", "u"}
			got := table(samples{f: {ours: tc.ours, upstream: tc.theirs}}, []row{{figure: f, target: tc.target}})
			if !strings.HasSuffix(got, tc.want+"\n") {
				t.Errorf("got\n%swant a last line that ends in\n%s", got, tc.want)
			}
		})
	}
}
