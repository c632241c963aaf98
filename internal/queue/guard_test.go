package queue

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/go-logr/logr/funcr"
	"k8s.io/apimachinery/pkg/types"
)

func TestAPanicIsLoggedAndBecomesAnError(t *testing.T) {
	var logged string
	log, name := funcr.New(func(_, line string) { logged += line }, funcr.Options{}), types.NamespacedName{Namespace: "team", Name: "app"}
	if err := Guard(log, name, func() error { return io.EOF }); !errors.Is(err, io.EOF) || logged != "" {
		t.Errorf("with no panic: got %v, and the log %q", err, logged)
	}
	err := Guard(log, name, func() error { panic("boom") })
	if err == nil || strings.Contains(err.Error(), "boom") || !strings.Contains(logged, "boom") || !strings.Contains(logged, "team/app") {
		t.Errorf("got %v, and the log %q", err, logged)
	}
}
