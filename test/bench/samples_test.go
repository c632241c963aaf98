package bench

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// A figure is one quantity of one workload.
type figure struct{ workload, unit string }

// samples holds what each run measured, by figure and side.
type samples map[figure]map[string][]float64

func (s samples) add(f figure, side string, v float64) {
	if s[f] == nil {
		s[f] = map[string][]float64{}
	}
	s[f][side] = append(s[f][side], v)
}

// median is NaN for what was not measured.
func (s samples) median(f figure, side string) float64 {
	if len(s[f][side]) == 0 {
		return math.NaN()
	}
	return median(s[f][side])
}

// A sample is a line of the file $SAMPLES: workload, unit, side and value.
const sampleLine = "%s %s %s %g\n"

// save appends one sample to the file, if there is one.
func save(path string, f figure, side string, v float64) error {
	if path == "" {
		return nil
	}
	file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, sampleLine, f.workload, f.unit, side, v)
	return errors.Join(err, file.Close())
}

// load returns what earlier runs saved.
func load(path string) (samples, error) {
	s := samples{}
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for line := range strings.Lines(string(data)) {
		var f figure
		var side string
		var v float64
		if _, err := fmt.Sscanf(line, sampleLine, &f.workload, &f.unit, &side, &v); err != nil {
			return nil, fmt.Errorf("%s has the line %q, which is not a sample: %w", path, line, err)
		}
		s.add(f, side, v)
	}
	return s, nil
}

func TestSamplesOutlastTheRun(t *testing.T) {
	path, f := filepath.Join(t.TempDir(), "samples"), figure{"Scale-1000", "writes/XR"}
	if got, err := load(path); err != nil || len(got) > 0 {
		t.Fatalf("before any was saved: got %v, %v", got, err)
	}
	want := []float64{1.25, never, -3e9}
	for _, v := range want {
		if err := save(path, f, ours, v); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := load(path); err != nil || !slices.Equal(got[f][ours], want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func median(all []float64) float64 {
	s := slices.Sorted(slices.Values(all))
	return (s[(len(s)-1)/2] + s[len(s)/2]) / 2
}
