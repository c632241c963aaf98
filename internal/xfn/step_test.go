package xfn

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A shelf has an object of every name but "absent" and "forbidden", and the
// schema of kind Known.
type shelf struct{}

func (shelf) Resources(_ context.Context, s *fnv1.ResourceSelector) ([]*unstructured.Unstructured, error) {
	switch s.GetMatchName() {
	case "absent":
		return nil, nil
	case "forbidden":
		return nil, errors.New("forbidden")
	}
	return []*unstructured.Unstructured{{Object: map[string]any{"name": s.GetMatchName()}}}, nil
}

func (shelf) Schema(_ context.Context, gvk schema.GroupVersionKind) (*structpb.Struct, error) {
	if gvk.Kind != "Known" {
		return nil, nil
	}
	return &structpb.Struct{}, nil
}

// needs turns "key=name" pairs into requirements.
func needs(pairs ...string) *fnv1.Requirements {
	r := &fnv1.Requirements{Resources: map[string]*fnv1.ResourceSelector{}}
	for _, pair := range pairs {
		key, name, _ := strings.Cut(pair, "=")
		r.Resources[key] = &fnv1.ResourceSelector{Match: &fnv1.ResourceSelector_MatchName{MatchName: name}}
	}
	return r
}

// given describes a request's required resources in the form that needs takes.
func given(req *fnv1.RunFunctionRequest) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(req.GetRequiredResources())) {
		key, items := key+"=", req.GetRequiredResources()[key].GetItems()
		for _, item := range items {
			key += item.GetResource().GetFields()["name"].GetStringValue()
		}
		pairs = append(pairs, key)
	}
	return strings.Join(pairs, ",")
}

type function func(req *fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse

func asks(pairs ...string) function {
	return func(*fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
		return &fnv1.RunFunctionResponse{Requirements: needs(pairs...)}
	}
}

// insists fails if what it is given under "a" is empty.
func insists(name string) function {
	return func(req *fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
		if given(req) == "a=" {
			return &fnv1.RunFunctionResponse{Results: []*fnv1.Result{{Severity: fnv1.Severity_SEVERITY_FATAL}}}
		}
		return asks("a=" + name)(req)
	}
}

// record runs a step and returns a copy of each request.
func record(t *testing.T, s Step, fn function) (requests []*fnv1.RunFunctionRequest, rsp *fnv1.RunFunctionResponse, err error) {
	if s.Request == nil {
		s.Request = &fnv1.RunFunctionRequest{}
	}
	rsp, err = s.Run(t.Context(), func(_ context.Context, _ string, req *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
		requests = append(requests, proto.CloneOf(req))
		return fn(req), nil
	}, shelf{})
	return requests, rsp, err
}

func TestRequirements(t *testing.T) {
	chained := func(req *fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
		if given(req) == "" {
			return asks("a=x")(req)
		}
		return asks("a=x", "b=y")(req)
	}
	restless := func(req *fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
		return asks("a=" + strings.TrimPrefix(given(req), "a=") + "x")(req)
	}
	for name, c := range map[string]struct {
		step  Step
		fn    function
		calls []string
		fatal bool
		err   string
	}{
		"none":                       {fn: asks(), calls: []string{""}},
		"one round":                  {fn: asks("a=x"), calls: []string{"", "a=x"}},
		"no match keeps the key":     {fn: asks("a=absent"), calls: []string{"", "a="}},
		"one leads to another":       {fn: chained, calls: []string{"", "a=x", "a=x,b=y"}},
		"a fatal result is final":    {fn: insists("absent"), calls: []string{"", "a="}, fatal: true},
		"six calls at most":          {fn: restless, calls: []string{"", "a=x", "a=xx", "a=xxx", "a=xxxx", "a=xxxxx"}, err: "didn't stabilize"},
		"the first failure by key":   {fn: asks("b=forbidden", "a=forbidden"), calls: []string{""}, err: `required resources "a": forbidden`},
		"declared come at once":      {step: Step{Declared: needs("d=x")}, fn: asks(), calls: []string{"d=x"}},
		"declared and asked again":   {step: Step{Declared: needs("d=x")}, fn: asks("d=x"), calls: []string{"d=x"}},
		"declared stay":              {step: Step{Declared: needs("d=x")}, fn: asks("a=y"), calls: []string{"d=x", "a=y,d=x"}},
		"a reused key wins":          {step: Step{Declared: needs("d=x")}, fn: asks("d=y"), calls: []string{"d=x", "d=y"}},
		"declared cannot be had":     {step: Step{Declared: needs("d=forbidden")}, fn: asks(), err: "forbidden"},
		"a hint saves a call":        {step: Step{Hint: needs("a=x")}, fn: asks("a=x"), calls: []string{"a=x"}},
		"an empty hint costs none":   {step: Step{Hint: needs()}, fn: asks("a=x"), calls: []string{"", "a=x"}},
		"a hint no longer wanted":    {step: Step{Hint: needs("a=x")}, fn: asks(), calls: []string{"a=x", ""}},
		"a hint that cannot be had":  {step: Step{Hint: needs("a=forbidden")}, fn: asks("a=x"), calls: []string{"", "a=x"}},
		"a stale hint is not fatal":  {step: Step{Hint: needs("a=absent")}, fn: insists("x"), calls: []string{"a=", "", "a=x"}},
		"a hint hides no real fault": {step: Step{Hint: needs("a=absent")}, fn: insists("absent"), calls: []string{"a=", "", "a="}, fatal: true},
	} {
		t.Run(name, func(t *testing.T) {
			requests, rsp, err := record(t, c.step, c.fn)
			var calls []string
			for _, req := range requests {
				calls = append(calls, given(req))
			}
			if !slices.Equal(calls, c.calls) {
				t.Errorf("the calls were given %q, want %q", calls, c.calls)
			}
			if (err != nil) != (c.err != "") || !strings.Contains(fmt.Sprint(err), c.err) {
				t.Errorf("got error %v, want %q", err, c.err)
			}
			if fatal := has(rsp, fnv1.Severity_SEVERITY_FATAL); fatal != c.fatal {
				t.Errorf("fatal is %t", fatal)
			}
		})
	}
}

func TestEachKindOfRequirementHasItsOwnAnswer(t *testing.T) {
	requests, _, err := record(t, Step{}, func(*fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
		return &fnv1.RunFunctionResponse{Requirements: &fnv1.Requirements{
			ExtraResources: needs("old=x").GetResources(),
			Schemas:        map[string]*fnv1.SchemaSelector{"known": {Kind: "Known"}, "unknown": {Kind: "Other"}},
		}}
	})
	if err != nil || len(requests) != 2 {
		t.Fatalf("%d calls, and error %v", len(requests), err)
	}
	last, schemas := requests[1], requests[1].GetRequiredSchemas()
	//nolint:staticcheck // Older functions still use it.
	if len(last.GetExtraResources()["old"].GetItems()) != 1 || given(last) != "" || len(schemas) != 2 ||
		schemas["known"].GetOpenapiV3() == nil || schemas["unknown"].GetOpenapiV3() != nil {
		t.Errorf("the last request is %v", last)
	}
}

func TestARepeatHasTheFirstDesiredStateAndTheLastContext(t *testing.T) {
	// The function adds what it is given to the context.
	gather := func(req *fnv1.RunFunctionRequest) *fnv1.RunFunctionResponse {
		rsp := asks("a=new")(req)
		seen := req.GetContext().GetFields()["seen"].GetStringValue() + "[" + given(req) + "]"
		rsp.Context = &structpb.Struct{Fields: map[string]*structpb.Value{"seen": structpb.NewStringValue(seen)}}
		rsp.Desired = &fnv1.State{Composite: &fnv1.Resource{}}
		return rsp
	}
	for _, hint := range []*fnv1.Requirements{nil, needs("a=old")} {
		requests, rsp, err := record(t, Step{Hint: hint}, gather)
		if err != nil {
			t.Fatal(err)
		}
		if seen := rsp.GetContext().GetFields()["seen"].GetStringValue(); seen != "[][a=new]" {
			t.Errorf("with hint %v the context holds %s", hint, seen)
		}
		if desired := requests[len(requests)-1].GetDesired(); desired != nil {
			t.Errorf("the repeat was given the desired state %v", desired)
		}
	}
}

func TestTheTagIsADigestOfTheFirstRequest(t *testing.T) {
	tags := func(s Step) (tags []string) {
		requests, _, err := record(t, s, asks("a=x"))
		if err != nil {
			t.Fatal(err)
		}
		for _, req := range requests {
			if n := len(req.GetMeta().GetCapabilities()); n != 5 {
				t.Errorf("a request names %d capabilities", n)
			}
			tags = append(tags, req.GetMeta().GetTag())
		}
		return tags
	}
	const ofNothing = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
	if got := tags(Step{}); !slices.Equal(got, []string{ofNothing, ofNothing}) {
		t.Errorf("an empty request and its repeat have tags %v", got)
	}
	if got := tags(Step{Hint: needs("a=stale")}); got[0] == ofNothing || got[1] != ofNothing {
		t.Errorf("a request with a hint, and the one without, have tags %v", got)
	}
	many := Step{Declared: needs("a=x", "b=x", "c=x", "d=x", "e=x")}
	for first, i := tags(many), 0; i < 10; i++ {
		if again := tags(many); !slices.Equal(first, again) {
			t.Fatalf("one request has tags %v and %v", first, again)
		}
	}
}
