package xfn

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
)

type requestMaker struct{ *rand.Rand }

func (r requestMaker) value(depth int) *structpb.Value {
	switch r.IntN(6 + 3*min(depth, 1)) {
	case 0:
		return structpb.NewNullValue()
	case 1:
		return structpb.NewNumberValue(float64(r.IntN(5)-2) / 2)
	case 2:
		return structpb.NewBoolValue(r.IntN(2) == 0)
	case 3:
		return []*structpb.Value{nil, {}}[r.IntN(2)]
	case 4, 5:
		// Lengths of one, two and three bytes.
		return structpb.NewStringValue(strings.Repeat("é", []int{0, 3, 62, 63, 64, 9000}[r.IntN(6)]))
	case 6:
		return structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{r.value(depth - 1), r.value(0)}[:r.IntN(3)]})
	}
	return structpb.NewStructValue(r.object(depth - 1))
}

func (r requestMaker) object(depth int) *structpb.Struct {
	if r.IntN(8) == 0 {
		return nil
	}
	s := &structpb.Struct{Fields: map[string]*structpb.Value{}}
	for range r.IntN(5) {
		s.Fields[strings.Repeat("k", r.IntN(3))+fmt.Sprint(r.IntN(20))[1:]] = r.value(depth)
	}
	return s
}

// newer adds a field that this version of the protocol lacks.
func (r requestMaker) newer(m proto.Message) {
	if r.IntN(4) == 0 {
		m.ProtoReflect().SetUnknown(protowire.AppendString(protowire.AppendTag(nil, 99, protowire.BytesType), "new"))
	}
}

func (r requestMaker) resource() *fnv1.Resource {
	if r.IntN(8) == 0 {
		return nil
	}
	res := &fnv1.Resource{Resource: r.object(3), Ready: fnv1.Ready(r.Int32N(3))}
	if r.IntN(2) == 0 {
		res.ConnectionDetails = map[string][]byte{"b": []byte("1"), "a": nil}
	}
	r.newer(res)
	return res
}

func (r requestMaker) state() *fnv1.State {
	if r.IntN(8) == 0 {
		return nil
	}
	s := &fnv1.State{Composite: r.resource(), Resources: map[string]*fnv1.Resource{}}
	for range r.IntN(4) {
		s.Resources[fmt.Sprint(r.IntN(20))] = r.resource()
	}
	r.newer(s)
	return s
}

func TestRequestsAreEncodedAsTheLibraryWould(t *testing.T) {
	r := requestMaker{rand.New(rand.NewPCG(1, 1))}
	for i := range 1000 {
		req := &fnv1.RunFunctionRequest{
			Meta: []*fnv1.RequestMeta{nil, {Tag: "tag"}}[r.IntN(2)], Observed: r.state(), Desired: r.state(), Input: r.object(1), Context: r.object(1),
			RequiredResources: map[string]*fnv1.Resources{"some": {Items: []*fnv1.Resource{r.resource()}}},
		}
		r.newer(req)
		want, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
		if err != nil {
			t.Fatal(err)
		}
		var same bool
		if err := encodeRequest(req, func(got []byte) { same = bytes.Equal(got, want) }); err != nil || !same {
			t.Fatalf("request %d is encoded differently, with error %v: %.2000v", i, err, req)
		}
	}
}

func TestInvalidTextIsNotEncoded(t *testing.T) {
	object := &structpb.Struct{Fields: map[string]*structpb.Value{"a": structpb.NewStringValue("\xff")}}
	for _, xr := range []*fnv1.Resource{{Resource: object}, {ConnectionDetails: map[string][]byte{"\xff": nil}}} {
		if err := encodeRequest(&fnv1.RunFunctionRequest{Observed: &fnv1.State{Composite: xr}}, func([]byte) {}); err == nil {
			t.Errorf("got no error for %v", xr)
		}
	}
}
