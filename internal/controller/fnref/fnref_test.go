package fnref

import (
	"testing"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestWhichOfTwoRevisionsIsCalled(t *testing.T) {
	revision := func(name string, number int64, deleted *metav1.Time) *pkgv1.FunctionRevision {
		r := &pkgv1.FunctionRevision{ObjectMeta: metav1.ObjectMeta{Name: name, DeletionTimestamp: deleted}}
		r.SetRevision(number)
		return r
	}
	now := new(metav1.Now())
	for name, tc := range map[string]struct{ called, other *pkgv1.FunctionRevision }{
		"the newer":            {revision("a", 2, nil), revision("b", 1, nil)},
		"the later name":       {revision("b", 1, nil), revision("a", 1, nil)},
		"the one that stays":   {revision("a", 1, nil), revision("b", 2, now)},
		"the newer if both go": {revision("a", 2, now), revision("b", 1, now)},
	} {
		if !supersedes(tc.called, tc.other) || supersedes(tc.other, tc.called) {
			t.Errorf("%s is not called", name)
		}
	}
}
