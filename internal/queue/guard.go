package queue

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/go-logr/logr"
)

// Guard turns a panic in a step into an error, so that a bug which one object
// meets does not stop the work on all the others. The error may be published, so
// only the log says what the panic was.
func Guard(log logr.Logger, name fmt.Stringer, step func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = errors.New("internal error; see the log of Crossplane core")
			log.Error(fmt.Errorf("%v", r), "Recovered from a panic", "name", name.String(), "stack", string(debug.Stack()))
		}
	}()
	return step()
}
