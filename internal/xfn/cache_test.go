package xfn

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"github.com/go-logr/logr/funcr"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A rig runs one step through a cache. It is the step's function and its Source.
type rig struct {
	*testing.T
	Pipelines
	now time.Time
	log []string

	// These are what the response depends on.
	code, input, object, schema string
	declared, hint              *fnv1.Requirements

	answer *fnv1.RunFunctionResponse
	err    error
	calls  int
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{T: t, now: time.Now(), answer: &fnv1.RunFunctionResponse{Meta: &fnv1.ResponseMeta{Ttl: durationpb.New(100 * time.Second)}, Requirements: needs("a=b")}}
	r.answer.Requirements.Schemas = map[string]*fnv1.SchemaSelector{"s": {ApiVersion: "v1", Kind: "Pod"}}
	log := funcr.New(func(_, line string) { r.log = append(r.log, line) }, funcr.Options{})
	r.Cache = NewCache(filepath.Join(t.TempDir(), "xfn"), 0, log, prometheus.NewRegistry())
	r.Cache.now = func() time.Time { return r.now }
	return r
}

func textStruct(text string) *structpb.Struct {
	return &structpb.Struct{Fields: map[string]*structpb.Value{"text": structpb.NewStringValue(text)}}
}

func (r *rig) Resources(context.Context, *fnv1.ResourceSelector) ([]*unstructured.Unstructured, error) {
	return []*unstructured.Unstructured{{Object: map[string]any{"text": r.object}}}, nil
}

func (r *rig) Schema(context.Context, schema.GroupVersionKind) (*structpb.Struct, error) {
	return textStruct(r.schema), nil
}

func (r *rig) locate(context.Context, string) (string, error) { return r.code, nil }

func (r *rig) forXR() *Pipeline {
	xr := &unstructured.Unstructured{}
	xr.SetUID("uid")
	return r.ForXR(xr, "composition", r.locate)
}

// hit runs the step, and reports whether the function was spared. Its name is
// an image's, as that of a step with a digest is.
func (r *rig) hit(p *Pipeline) bool {
	r.Helper()
	before := r.calls
	step := Step{Function: "registry.invalid/f@sha256:0", Request: &fnv1.RunFunctionRequest{Input: textStruct(r.input)}, Declared: r.declared, Hint: r.hint}
	rsp, err := p.Run(r.Context(), "step", step, func(context.Context, string, *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
		r.calls++
		return r.answer, r.err
	}, r)
	if !errors.Is(err, r.err) || err == nil && !proto.Equal(rsp, r.answer) {
		r.Fatalf("got %v and %v, want %v and %v", rsp, err, r.answer, r.err)
	}
	return r.calls == before
}

func (r *rig) files() []string {
	files, _ := filepath.Glob(filepath.Join(r.Cache.dir, "*", "*")) // The pattern is valid.
	return files
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func TestWhatEndsACachedResponse(t *testing.T) {
	after := func(d time.Duration) func(*rig) { return func(r *rig) { r.now = r.now.Add(d) } }
	for name, tc := range map[string]struct {
		change func(*rig)
		hit    bool
	}{
		"nothing":                  {func(*rig) {}, true},
		"a hint":                   {func(r *rig) { r.hint = r.answer.GetRequirements() }, true},
		"most of the TTL":          {after(89 * time.Second), true},
		"the earliest TTL pass":    {after(90 * time.Second), false},
		"a clock that is set back": {after(-time.Second), false},
		"a lowered limit":          {func(r *rig) { r.Cache.maxTTL, r.now = time.Second, r.now.Add(time.Second) }, false},
		"the request":              {func(r *rig) { r.input = "new" }, false},
		"the function's code":      {func(r *rig) { r.code = "new" }, false},
		"a required resource":      {func(r *rig) { r.object = "new" }, false},
		"a required schema":        {func(r *rig) { r.schema = "new" }, false},
		"declared requirements":    {func(r *rig) { r.declared = needs("c=d") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.hit(r.forXR())
			tc.change(r)
			if got := r.hit(r.forXR()); got != tc.hit || len(r.files()) != 1 || len(r.log) > 0 {
				t.Errorf("hit: %t, want %t; files %q; log %q", got, tc.hit, r.files(), r.log)
			}
		})
	}
}

func TestWhatIsNotCached(t *testing.T) {
	for name, change := range map[string]func(*rig){
		"no TTL":         func(r *rig) { r.answer.Meta = nil },
		"a negative TTL": func(r *rig) { r.answer.Meta.Ttl = durationpb.New(-time.Hour) },
		"a fatal result": func(r *rig) { r.answer.Results = []*fnv1.Result{{Severity: fnv1.Severity_SEVERITY_FATAL}} },
		"an error":       func(r *rig) { r.err = errors.New("down") },
	} {
		r := newRig(t)
		change(r)
		r.hit(r.forXR())
		if r.hit(r.forXR()) || len(r.files()) > 0 {
			t.Errorf("%s was cached", name)
		}
	}
}

func TestAHitHasItsAge(t *testing.T) {
	r := newRig(t)
	first, second := r.forXR(), r.forXR()
	r.hit(first)
	r.now = r.now.Add(time.Minute)
	if r.hit(second); first.Age("step") != 0 || second.Age("step") != time.Minute {
		t.Errorf("the ages are %s and %s", first.Age("step"), second.Age("step"))
	}
}

func TestOperationsShareResponses(t *testing.T) {
	r := newRig(t)
	for i, input := range []string{"a", "b", "a", "b"} {
		r.input = input
		if got := r.hit(r.ForOperation(&unstructured.Unstructured{}, r.locate)); got != (i >= 2) {
			t.Errorf("operation %d: hit is %t", i, got)
		}
	}
}

func TestAnyDamageToAFileIsAMiss(t *testing.T) {
	r := newRig(t)
	r.hit(r.forXR())
	file := r.files()[0]
	whole, err := os.ReadFile(file)
	r.must(err)
	for i := 0; i < len(whole); i += 13 {
		flipped := append([]byte{}, whole...)
		flipped[i] ^= 1
		for _, damaged := range [][]byte{whole[:i], flipped} {
			r.must(os.WriteFile(file, damaged, 0o600))
			if r.hit(r.forXR()) || !r.hit(r.forXR()) {
				t.Fatalf("damage at byte %d was not found, or not repaired", i)
			}
		}
	}
	if len(r.log) == 0 || len(r.log) > 5 || !strings.Contains(r.log[0], "corrupt") {
		t.Errorf("the log has %q", r.log)
	}
}

func TestSweepDeletesOnlyOurExpiredFiles(t *testing.T) {
	r := newRig(t)
	r.hit(r.forXR())
	dir := filepath.Dir(r.files()[0])
	for _, name := range []string{"foreign", partialPrefix + "1" + cacheSuffix} {
		r.must(os.WriteFile(filepath.Join(dir, name), nil, 0o600))
		r.must(os.Chtimes(filepath.Join(dir, name), r.now, r.now))
	}
	for _, want := range []int{3, 2, 1} {
		r.now = r.now.Add(40 * time.Second)
		if r.Cache.sweep(); len(r.files()) != want {
			t.Fatalf("got %q, want %d files", r.files(), want)
		}
	}
	if filepath.Base(r.files()[0]) != "foreign" {
		t.Errorf("%s is left", r.files())
	}
}
