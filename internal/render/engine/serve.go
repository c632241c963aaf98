// Package engine speaks the protocol by which Crossplane's CLI has a core
// binary render an XR: one protobuf request in, one response out.
package engine

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/render"
	"github.com/stillplane/stillplane/internal/render/manifest"
	"github.com/stillplane/stillplane/internal/render/runtimes"
)

const maxRequestSize = 256 << 20

// A PartialError is a fatal result, after which there is still a response.
type PartialError struct{ error }

// ExitCode is how the CLI knows to read that response.
func (PartialError) ExitCode() int { return 3 }

// Serve answers one request. Unless its error is a PartialError, it writes
// either a whole response or nothing.
func Serve(ctx context.Context, in io.Reader, out io.Writer) error {
	data, err := io.ReadAll(io.LimitReader(in, maxRequestSize+1))
	if err == nil && len(data) > maxRequestSize {
		err = fmt.Errorf("it is larger than the limit of %d MiB", maxRequestSize>>20)
	}
	if err != nil {
		return fmt.Errorf("cannot read the request: %w", err)
	}
	inputs, functions, err := decodeRequest(data)
	if err != nil {
		return fmt.Errorf("invalid RenderRequest: %w", err)
	}
	request, err := render.NewRequest(inputs)
	if err != nil {
		return err
	}
	set := &runtimes.Set{}
	defer set.Stop()
	if err := set.Start(ctx, functions); err != nil {
		return err
	}

	outcome, failure := request.Reconcile(ctx, set.Run)
	if _, fatal := errors.AsType[*compose.FatalError](failure); fatal {
		failure = PartialError{failure}
	} else if failure != nil {
		return failure
	}
	if data, err = encodeResponse(outcome); err == nil {
		_, err = out.Write(data)
	}
	if err != nil {
		return fmt.Errorf("cannot write the response: %w", err)
	}
	return failure
}

func decodeRequest(data []byte) (in render.Inputs, functions []runtimes.Function, err error) {
	m, err := open(data)
	if err != nil {
		return in, nil, err
	}
	var errs []error
	many := func(field protowire.Number, name string) (objects []*manifest.Object) {
		bodies, err := m.objects(field)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, err))
		}
		for _, body := range bodies {
			if len(body) == 0 {
				continue // The CLI sends one for a document that is all comment.
			}
			o, err := manifest.New(name, body)
			objects, errs = append(objects, o), append(errs, err)
		}
		return objects
	}
	one := func(field protowire.Number, name string) *manifest.Object {
		if objects := many(field, name); len(objects) > 0 {
			return objects[len(objects)-1]
		}
		if field != inXRD {
			errs = append(errs, fmt.Errorf("%s is not set", name))
		}
		return nil
	}
	in = render.Inputs{
		XR: one(inXR, "composite_resource"), Composition: one(inComposition, "composition"), XRD: one(inXRD, "composite_resource_definition"),
		Observed: many(inObserved, "observed_resources"), Required: many(inRequired, "required_resources"),
		Credentials: many(inCredentials, "credentials"), Schemas: many(inSchemas, "required_schemas"),
	}
	in.Observed = slices.DeleteFunc(in.Observed, func(o *manifest.Object) bool { return o.GetName() == "" })
	listed, err := m.messages(inFunctions)
	for _, f := range listed {
		functions = append(functions, runtimes.Function{Name: f.text(functionName), Address: f.text(functionAddress), Runtime: runtimes.Development})
	}
	return in, functions, errors.Join(append(errs, err)...)
}

func encodeResponse(o *render.Outcome) ([]byte, error) {
	b := &builder{}
	b.object(outXR, o.XR.Object)
	for _, r := range o.Composed {
		if r.Err == nil {
			b.object(outComposed, r.Object.Object)
		}
	}
	for _, r := range o.Deleted {
		b.object(outDeleted, r.Object)
	}
	for _, e := range o.Events {
		b.bytes(outEvents, new(builder).text(eventType, render.EventType(e)).text(eventReason, e.Reason).text(eventMessage, e.Message).data)
	}
	for _, s := range o.Asked.Resources {
		b.selector(outRequired, s)
	}
	for _, s := range o.Asked.Schemas {
		b.selector(outSchemas, s)
	}
	return b.envelope()
}

// selector writes a message's JSON form as a Struct.
func (b *builder) selector(field protowire.Number, s proto.Message) {
	var object map[string]any
	text, err := protojson.Marshal(s)
	if err == nil {
		err = json.Unmarshal(text, &object)
	}
	b.err = errors.Join(b.err, err)
	b.object(field, object)
}
