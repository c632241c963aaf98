package ops

import (
	"encoding/json"
	"slices"
	"strconv"

	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
)

const (
	// annotationHandled holds a WatchOperation's progress. Without it a restart
	// would run again for every object whose Operation has been pruned.
	annotationHandled = "ops.crossplane.io/handled"

	maxWaiting = 64
)

// A progress says which states of the watched objects have had their run.
type progress struct {
	// Scope stands for the WatchOperation and what it watches. In a copy, or in
	// another cluster, the versions would mean nothing.
	Scope string `json:"scope"`

	// Every state up to this resource version has, but for those that are waiting.
	Version uint64   `json:"version,string"`
	Waiting []string `json:"waiting,omitempty"`
}

func scopeOf(o *opsv1alpha1.WatchOperation) string {
	return strconv.FormatUint(apply.Hash([]any{string(o.UID), o.Spec.Watch.Namespace, labels.Set(o.Spec.Watch.MatchLabels).String()}), 36)
}

// progressOf takes an annotation that does not parse for none.
func progressOf(o *opsv1alpha1.WatchOperation) progress {
	var p progress
	if json.Unmarshal([]byte(o.Annotations[annotationHandled]), &p) != nil {
		return progress{}
	}
	return p
}

func (p progress) String() string {
	text, _ := json.Marshal(p) // Strings and numbers always encode.
	return string(text)
}

func (p progress) covers(name types.NamespacedName, version uint64) bool {
	return version != 0 && version <= p.Version && !slices.Contains(p.Waiting, name.String())
}

// progress moves only when a watched object does, so a settled one is not rewritten.
func (v *view) progress() progress {
	p := progress{Scope: v.handled.Scope, Version: min(v.handled.Version, v.position)}
	for name := range v.matches {
		// An object may have been read ahead of the watch, and so ahead of others' changes.
		if t := v.objects[name]; !t.due && !t.unread && !t.own {
			p.Version = max(p.Version, min(t.version, v.position))
		}
	}
	for _, t := range v.oldestFirst(func(t *target) bool { return t.due || t.unread }) {
		switch version, matches := v.matches[t.name]; {
		case !matches || version == 0 || version > p.Version:
		case len(p.Waiting) < maxWaiting:
			p.Waiting = append(p.Waiting, t.name.String())
		default:
			p.Version = version - 1
		}
	}
	v.handled = p
	return p
}
