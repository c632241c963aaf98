package spin

import (
	"math/bits"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
)

// A Cause is why a field spins.
type Cause string

// The causes.
const (
	Fight          Cause = "Fight"
	UnstableOutput Cause = "UnstableOutput"
	Oscillation    Cause = "Oscillation"
	Runaway        Cause = "Runaway"
)

// A Write is one request that a pass is about to make.
type Write struct {
	Subject Subject

	// Object is the live object, or else the desired one.
	Object  *unstructured.Unstructured
	Changes []apply.Change

	// SameIntent is set if the desired state is the one last in place.
	SameIntent bool

	// Author names the pipeline step that sets a field.
	Author func(apply.Change) string

	// Impure runs an earlier pass's pipeline again on that pass's inputs, and
	// reports whether the field comes out differently. It may be nil.
	Impure func(apply.Change) bool
}

// A field is the history of our writes to one path.
type field struct {
	want    uint64
	written time.Time
	clock   clock

	// restored are the times at which we put want back.
	restored trail
	managers []string

	// These count changes of the desired value since the last user input.
	values  trail
	changes window
	total   uint
	// streak counts those that nothing but our own write provoked, running.
	streak int64
	// returns counts those that looped back to an earlier value, running.
	returns int64
	// stale is set if the last one came with no news, and looped if it came
	// with nothing from outside either.
	stale, looped bool
	impure        bool

	// answers are how long the last two writes stood. noticed is set once the
	// latest is known not to have.
	answers [2]time.Duration
	noticed bool

	// spinning is the cause for which the field is part of an episode.
	spinning Cause
}

// A reading is what one pending change means, given its field's history.
type reading struct {
	apply.Change
	*field

	// restores is set if the change puts back a value that we still want.
	restores bool
	// taken is set if another manager has the field that we last wrote.
	taken bool

	// These say what came between the field's last change and this one.
	user, news, outside, input bool
}

func (p *Pass) read(h *history, w Write, c apply.Change) reading {
	f, known := h.fields[c.Path]
	if !known {
		f = &field{}
	}
	r := reading{
		Change: c, field: f,
		restores: w.SameIntent || known && f.want == c.Want,
		taken:    known && !c.Owned && len(c.Managers) > 0,
		user:     f.clock.user != p.clock.user,
		news:     f.clock.news != p.clock.news,
		outside:  f.clock.outside != p.clock.outside,
		input:    f.clock.input != p.clock.input,
	}
	// A busy XR runs so often that its TTL never gets to expire.
	if ttl := p.Inputs.TTL; ttl > 0 && p.Now.Sub(f.written) >= ttl/2 && f.spinning == "" {
		r.outside, r.input = true, true
	}
	// Every new resource is news, so news cannot excuse making them without end.
	r.news = r.news && c.Path != PathCount
	return r
}

// returning reports whether the change is to a value that the field has had.
func (r reading) returning(now time.Time) bool {
	_, same := r.values.visits(now.Add(-horizon), r.Want)
	return same > 0
}

// probe catches a pipeline whose every answer looks explained, because a
// provider acknowledges each write before the next pass runs, or looks like an
// oscillation, because it has few values to pick from. It costs a run of the
// pipeline, so it is tried at ever longer intervals.
func (r reading) probe(w Write, now time.Time) {
	if w.Impure == nil || r.impure || r.restores || r.user || r.outside || r.total < 2 || bits.OnesCount(r.total) != 1 {
		return
	}
	if r.Path == PathGrowth || !r.input && (r.Path == PathExistence || !r.returning(now)) {
		return
	}
	// A token that has just expired is impure too, so more must follow.
	if r.impure = w.Impure(r.Change); r.impure {
		r.streak = max(r.streak, 2)
	}
}

// suspicions lists the causes for which there is any evidence, likeliest first.
func (r reading) suspicions(now time.Time) []Cause {
	var causes []Cause
	switch {
	case r.restores && (len(r.restored) > 0 || r.spinning == Fight):
		return []Cause{Fight}
	case r.restores && r.spinning == "":
		// A first repair is only evidence among many others to this resource.
		return nil
	case r.spinning != "" && r.spinning != Fight:
		return []Cause{r.spinning}
	case r.user:
		return nil
	}
	returning := r.returning(now)
	if r.streak > 0 && (r.impure && !r.outside || !r.input && !returning) {
		causes = append(causes, UnstableOutput)
	}
	if returning && r.looped && !r.news && !r.outside {
		causes = append(causes, Oscillation)
	}
	if r.taken {
		causes = append(causes, Fight)
	}
	if r.stale && !r.news {
		causes = append(causes, Runaway)
	}
	return causes
}

func (r reading) evidence(h *history, cause Cause, now time.Time, window time.Duration) Evidence {
	since := now.Add(-window)
	e := h.deltas.evidence(cause, now, window)
	e.Managers, e.Changes = r.rivals(), r.changes.count(since)
	_, e.RoundTrips = r.values.visits(since, r.Want)
	switch {
	case cause == Fight && r.restores:
		e.Streak, _ = r.restored.visits(now.Add(-horizon), 0)
	case cause == UnstableOutput:
		e.Streak = r.streak
	case cause == Oscillation:
		e.Streak = r.returns
	}
	return e
}

// evidence starts a case with the generation deltas of the last span.
func (w window) evidence(cause Cause, now time.Time, span time.Duration) Evidence {
	unexplained, explained := w.since(now.Add(-span))
	return Evidence{
		Cause: string(cause), Histogram: unexplained[:], Explained: explained[:],
		Rate: float64(unexplained.AtLeast(1)+explained.AtLeast(1)) / span.Minutes(),
	}
}

// rivals are the other managers of the field. Our repair erases their names
// from the object, so they are remembered.
func (r reading) rivals() []string {
	if len(r.Managers) > 0 {
		return r.Managers
	}
	return r.managers
}

// notice records how long our last write stood.
func (r reading) notice(now time.Time) {
	if !r.noticed && !r.written.IsZero() {
		r.answers = [2]time.Duration{now.Sub(r.written), r.answers[0]}
		r.noticed = true
	}
}

// growth sums up the changes that add a field never written before, and returns
// the others too. A map that gains a key on every pass has no one field to blame.
func (h *history) growth(w Write) (sum, others []apply.Change) {
	for _, c := range w.Changes {
		if c.Have != 0 || w.SameIntent || h.fields[c.Path] != nil || !isField(c.Path) {
			others = append(others, c)
		} else if sum == nil {
			c.Path, c.Want = PathGrowth, apply.Mix(apply.Hash(c.Path), c.Want)
			sum = []apply.Change{c}
		}
	}
	return sum, others
}

func isField(path string) bool {
	return path != PathExistence && path != PathNames && path != PathCount && path != PathGrowth
}

func appendNew(list []string, items ...string) []string {
	for _, item := range items {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}
