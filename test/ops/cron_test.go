package ops

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

func (w world) cron(fn *h.Function, schedule string, fields ...string) {
	w.T.Helper()
	w.crons.Temporary(w.ID, "spec: {schedule: %q, operationTemplate: {metadata: {labels: {team: a}, annotations: {note: b}}, spec: {retryLimit: 1, pipeline: [%s]}}, %s}",
		schedule, fn.Step("s"), strings.Join(fields, ", "))
}

func TestCronRunsOnScheduleAndKeepsAHistory(t *testing.T) {
	w := parallel(t)
	fn := w.function("fn", func(c *h.Call) {
		if c.N <= 3 {
			c.Fatal("not yet")
		}
	})
	w.cron(fn, "@every 1s", "successfulHistoryLimit: 2")
	w.awaitCalls(fn, 5)
	w.crons.Patch(w.ID, "spec: {schedule: 'CRON_TZ=Asia/Tokyo 0 0 29 2 *'}")
	cron := w.crons.Await(w.ID, h.Synced, h.Cond("Scheduling", "True", "ScheduleActive"),
		h.Not("status.lastScheduleTime", nil), h.Not("status.lastSuccessfulTime", nil), h.Has("status.runningOperationRefs", nil))

	w.Still()
	children := w.awaitChildren(ofCron, 3, h.Has("metadata.labels.team", "a"), h.Has("metadata.annotations.note", "b"), h.Has("metadata.ownerReferences[0].uid", cron.UID()))
	if kept := slices.DeleteFunc(children, func(o h.Object) bool { return !o.Is(failed("not yet")) }); len(kept) != 1 {
		t.Errorf("%d failed Operations were kept, want 1", len(kept))
	}
}

func TestCronPausesAndResumes(t *testing.T) {
	w := parallel(t)
	fn := w.function("fn", func(*h.Call) {})
	w.cron(fn, "@every 1s", "successfulHistoryLimit: 0")
	w.awaitCalls(fn, 1)
	w.crons.Patch(w.ID, pause)
	w.crons.Await(w.ID, h.Cond("Synced", "False", "ReconcilePaused"), h.Cond("Scheduling", "False", "SchedulePaused"))
	w.Settle()
	before := calls(fn)
	w.crons.Patch(w.ID, unpause)
	w.awaitCalls(fn, before+2)
	w.crons.Await(w.ID, h.Synced)
}

// lastRan pauses a CronOperation whose last run was long ago.
func (w world) lastRan(fn *h.Function, ago time.Duration, fields string) time.Time {
	w.T.Helper()
	w.crons.Temporary(w.ID, "{%s, spec: {schedule: '@every 1h', operationTemplate: {spec: {pipeline: [%s]}}, %s}}", pause, fn.Step("s"), fields)
	w.crons.Await(w.ID, h.Cond("Scheduling", "False"))
	last := time.Now().Add(-ago).Truncate(time.Second)
	w.crons.Patch(w.ID, "status: {lastScheduleTime: %q}", last.UTC().Format(time.RFC3339))
	return last
}

func TestMissedSlotsYieldOneRun(t *testing.T) {
	w := parallel(t)
	fn := w.function("fn", func(*h.Call) {})
	last := w.lastRan(fn, 5*time.Hour, "")
	w.crons.Patch(w.ID, unpause)
	w.settledAt(fn, 1)
	w.awaitChildren(ofCron, 1, h.Has("metadata.name", fmt.Sprint(w.ID, "-", last.Add(time.Hour).Unix())))
}

func TestAMissedDeadlineStopsNoLaterRun(t *testing.T) {
	w := parallel(t)
	fn := w.function("fn", func(*h.Call) {})
	last := w.lastRan(fn, 5*time.Hour-2*time.Second, "startingDeadlineSeconds: 600")
	w.crons.Patch(w.ID, unpause)
	w.AwaitEvent(w.ID, "Warning MissedSchedule", "600 seconds")
	w.awaitChildren(ofCron, 1, succeeded, h.Has("metadata.name", fmt.Sprint(w.ID, "-", last.Add(5*time.Hour).Unix())))
}

func TestBadSchedulesStopNothingElse(t *testing.T) {
	w := parallel(t)
	fn := w.function("fn", func(*h.Call) {})
	w.cron(fn, "daily")
	w.crons.Await(w.ID, h.Cond("Scheduling", "False", "ScheduleInvalid", `"daily"`, "5 fields"), h.Cond("Synced", "False"))
	w.AwaitEvent(w.ID, "Warning InvalidSchedule")
	w.crons.Patch(w.ID, "spec: {schedule: TZ=UTC}")
	w.crons.Await(w.ID, h.Cond("Scheduling", "False", "followed by a space"))
	w.crons.Patch(w.ID, "spec: {schedule: '@every 1s', failedHistoryLimit: -1}")
	w.crons.Await(w.ID, h.Cond("Scheduling", "False", "must be 0 or more"))
	w.settledAt(fn, 0)
	w.crons.Patch(w.ID, "spec: {failedHistoryLimit: 1}")
	w.awaitCalls(fn, 1)
}

func TestCronConcurrency(t *testing.T) {
	start := func(t *testing.T, policy string) (world, *h.Function, gate) {
		w, g := parallel(t), newGate()
		fn := w.function("fn", g.wait)
		w.cron(fn, "@every 1s", "concurrencyPolicy: "+policy)
		return w, fn, g
	}
	t.Run("Allow", func(t *testing.T) {
		w, _, _ := start(t, "Allow")
		w.crons.Await(w.ID, h.Not("status.runningOperationRefs[1]", nil))
	})
	t.Run("Forbid", func(t *testing.T) {
		w, fn, g := start(t, "Forbid")
		w.settledAt(fn, 1)
		w.crons.Expect(w.ID, h.Len("status.runningOperationRefs", 1))
		g.open()
		w.awaitCalls(fn, 2)
	})
	t.Run("Replace", func(t *testing.T) {
		w, fn, _ := start(t, "Replace")
		w.awaitCalls(fn, 3)
		w.crons.Patch(w.ID, pause)
		w.crons.Await(w.ID, h.Cond("Scheduling", "False"), h.Len("status.runningOperationRefs", 1))
		w.awaitChildren(ofCron, 1, running)
	})
}
