package xfn

import (
	"bytes"
	"math/rand/v2"
	"testing"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/protobuf/types/known/structpb"
)

func TestASealedObjectIsSentAsAnOpenOneIs(t *testing.T) {
	observing := func(s *structpb.Struct) *fnv1.RunFunctionRequest {
		return &fnv1.RunFunctionRequest{Observed: &fnv1.State{Composite: &fnv1.Resource{Resource: s}}}
	}
	r := requestMaker{rand.New(rand.NewPCG(1, 1))}
	for i := range 1000 {
		object := r.object(3).AsMap()
		if i%2 == 0 {
			object["whole"] = []any{r.Int64(), int64(i), []any{}, map[string]any{}}
		}
		open, err := structpb.NewStruct(object)
		if err != nil {
			t.Fatal(err)
		}
		sealed, err := Seal(object)
		if err != nil {
			t.Fatal(err)
		}
		want, _ := canonical.Marshal(observing(open))
		byLibrary, _ := canonical.Marshal(observing(sealed))
		var same bool
		if err := encodeRequest(observing(sealed), func(got []byte) { same = bytes.Equal(got, want) }); err != nil || !same || !bytes.Equal(byLibrary, want) {
			t.Fatalf("object %d is encoded differently, with error %v: %.2000v", i, err, object)
		}
	}
}

func TestWhatAStructCannotHoldIsNotSealed(t *testing.T) {
	for _, object := range []map[string]any{{"\xff": nil}, {"a": []any{"\xff"}}, {"a": struct{}{}, "b": "fine"}} {
		if _, err := Seal(object); err == nil {
			t.Errorf("got no error for %v", object)
		}
	}
}
