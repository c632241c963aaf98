package operate

import (
	"encoding/json"
	"testing"

	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/randfill"

	"github.com/stillplane/stillplane/internal/apply"
)

// A field that the API gains, and Steps forgets, would be accepted and ignored.
func TestStepsLoseNoField(t *testing.T) {
	var spec opsv1alpha1.OperationSpec
	randfill.NewWithSeed(1).NilChance(0).NumElements(2, 2).Funcs(func(r *runtime.RawExtension, _ randfill.Continue) { r.Raw = []byte(`{"a":1}`) }).Fill(&spec)
	generic := func(v any) (out any) {
		data, err := json.Marshal(v)
		if err == nil {
			err = json.Unmarshal(data, &out)
		}
		if err != nil {
			t.Fatal(err)
		}
		return out
	}
	if got, want := generic(Steps(spec)), generic(spec.Pipeline); !apply.Equal(got, want) {
		t.Errorf("got %v\nwant %v", got, want)
	}
}
