package composite

import (
	"strings"
	"testing"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/queue"
)

// The pass's own guard cannot catch a panic in another goroutine.
func TestPanicInAParallelWriteFailsItsTask(t *testing.T) {
	p := &pass{xr: &xr{kind: &Kind{}}, turn: turn{pair: &pair{throttle: queue.NewThrottle(1, slowWrite)}}}
	// With no informer, sending either of them panics.
	p.tasks = []*task{{request: &apply.Request{}}, {request: &apply.Request{}}}
	p.sendAll(t.Context())
	for i, task := range p.tasks {
		if task.err == nil || !strings.Contains(task.err.Error(), "internal error") {
			t.Errorf("task %d ended with %v, want an internal error", i, task.err)
		}
	}
}
