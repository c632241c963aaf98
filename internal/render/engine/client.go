package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/crossplane/crossplane-runtime/v2/pkg/xcrd"
	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/structpb"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/render"
	"github.com/stillplane/stillplane/internal/render/manifest"
	"github.com/stillplane/stillplane/internal/render/runtimes"
	"github.com/stillplane/stillplane/internal/xfn"
)

// Call has another binary or image render a request against running functions.
// The outcome has a context only if withContext is set.
func Call(ctx context.Context, engine runtimes.Job, set *runtimes.Set, r render.Inputs, withContext bool) (*render.Outcome, error) {
	l, pipeline := composite, r.Composition
	if r.Operation != nil {
		l, pipeline = operation, r.Operation
	}
	addresses, steps := set.Addresses(), pipeline.DeepCopy()
	carrier := &contextCarrier{initial: r.Context}
	if withContext || r.Context != nil {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
		if err != nil {
			return nil, fmt.Errorf("cannot serve the context: %w", err)
		}
		server := grpc.NewServer(grpc.MaxRecvMsgSize(xfn.DefaultMaxMessageSize))
		fnv1.RegisterFunctionRunnerServiceServer(server, carrier)
		go func() { _ = server.Serve(listener) }() // It returns when stopped.
		defer server.Stop()
		addresses[carrierName] = listener.Addr().String()
		if err := addCarrierSteps(steps); err != nil {
			return nil, err
		}
	}
	for name, address := range addresses {
		addresses[name] = engine.Reach(address)
	}
	request, err := encodeRequest(l, r, steps, addresses)
	if err != nil {
		return nil, err
	}

	engine.Args = []string{"internal", "render"}
	response, err := set.RunJob(ctx, engine, request)
	if err != nil {
		return nil, fmt.Errorf("the engine %s failed: %w", engine.Binary+engine.Image, err)
	}
	outcome, err := decodeResponse(l, response)
	if err != nil {
		return nil, fmt.Errorf("%s gave no valid RenderResponse; check that it is Crossplane v2.3 or later: %w", engine.Binary+engine.Image, err)
	}
	outcome.Context = carrier.final.Load()
	return outcome, nil
}

// encodeRequest sends steps in place of the Composition or the Operation.
func encodeRequest(l layout, in render.Inputs, steps *unstructured.Unstructured, addresses map[string]string) ([]byte, error) {
	b := &builder{}
	add := func(field protowire.Number, objects ...*manifest.Object) {
		for _, o := range objects {
			if o != nil {
				b.object(field, o.Object)
			}
		}
	}
	if l == operation {
		b.operation(steps.Object)
	} else {
		add(inXR, in.XR)
		b.object(inComposition, steps.Object)
		add(inObserved, in.Observed...)
		add(inXRD, in.XRD)
	}
	for _, name := range slices.Sorted(maps.Keys(addresses)) {
		b.bytes(l.functions, new(builder).text(functionName, name).text(functionAddress, addresses[name]).data)
	}
	add(l.required, in.Required...)
	add(l.credentials, in.Credentials...)
	add(l.schemas, in.Schemas...)
	return b.envelope(l.envelope)
}

// decodeResponse reads the parts that are printed.
func decodeResponse(l layout, data []byte) (*render.Outcome, error) {
	kind, m, err := open(data)
	if err != nil {
		return nil, err
	}
	xr, xrErr := m.objects(outSubject)
	composed, composedErr := m.objects(outResources)
	events, eventsErr := m.messages(l.events)
	if err := errors.Join(xrErr, composedErr, eventsErr); err != nil {
		return nil, err
	}
	if len(xr) == 0 || kind != l.envelope {
		return nil, errors.New("it lacks the object that was to be rendered")
	}
	o := &render.Outcome{XR: &unstructured.Unstructured{Object: xr[0]}}
	for _, body := range composed {
		object := &unstructured.Unstructured{Object: body}
		name := xcrd.GetCompositionResourceName(object)
		if l == operation {
			name = render.AppliedName(object)
		}
		o.Composed = append(o.Composed, compose.Resource{Name: name, Object: object})
	}
	slices.SortStableFunc(o.Composed, func(a, b compose.Resource) int { return strings.Compare(a.Name, b.Name) })
	for _, e := range events {
		o.Events = append(o.Events, compose.Event{Warning: e.text(eventType) == "Warning", Reason: e.text(eventReason), Message: e.text(eventMessage)})
	}
	return o, nil
}

const carrierName = "crossplane-render-context"

// A contextCarrier is a function that gets the context into and out of a
// pipeline, as the protocol has no field for it.
type contextCarrier struct {
	fnv1.UnimplementedFunctionRunnerServiceServer
	initial *structpb.Struct
	final   atomic.Pointer[structpb.Struct]
}

func addCarrierSteps(pipeline *unstructured.Unstructured) error {
	step := func(name string, first bool) []any {
		return []any{map[string]any{"step": name, "functionRef": map[string]any{"name": carrierName}, "input": map[string]any{"first": first}}}
	}
	steps, _, _ := unstructured.NestedSlice(pipeline.Object, "spec", "pipeline")
	steps = slices.Concat(step("crossplane-render-inject-context", true), steps, step("crossplane-render-extract-context", false))
	return unstructured.SetNestedSlice(pipeline.Object, steps, "spec", "pipeline")
}

func (c *contextCarrier) RunFunction(_ context.Context, req *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
	rsp := &fnv1.RunFunctionResponse{Meta: &fnv1.ResponseMeta{Tag: req.GetMeta().GetTag()}, Desired: req.GetDesired(), Context: req.GetContext()}
	if !req.GetInput().GetFields()["first"].GetBoolValue() {
		c.final.Store(req.GetContext())
	} else if c.initial != nil {
		rsp.Context = c.initial
	}
	return rsp, nil
}
