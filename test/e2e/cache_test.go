package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	h "github.com/stillplane/stillplane/test/harness"
)

const cacheMetric = "function_run_function_response_cache_"

func (w world) awaitLog(text string) {
	w.T.Helper()
	w.Eventually(func() error { return same("core has logged "+text, strings.Contains(w.Core().Log(), text), true) })
}

func (w world) awaitFunctionMetric(fn *h.Function, name string, labels ...string) {
	w.T.Helper()
	w.Eventually(func() error {
		return same(name+" has moved", w.Metrics().Sum(name, append(labels, "function_name", fn.Name)...) > 0, true)
	})
}

func TestResponseCache(t *testing.T) {
	w := alone(t)
	dir := filepath.Join(t.TempDir(), "xfn")
	flags := []string{"--enable-function-response-cache", "--xfn-cache-dir=" + dir}
	w.RestartCore(flags...)
	w.ConfigMaps().Create("setting", "data: {value: old}")
	costly := w.Function("costly", func(c *h.Call) {
		c.Put("w", w.widgets, "spec: {value: %q}", strings.Join(field(c.Require("r", w.ConfigMaps().ByName("setting")), "data.value"), ""))
		c.TTL(time.Hour)
	})
	brief := w.Function("brief", func(c *h.Call) { c.TTL(time.Second) })
	w.Composition("main", w.xrs, costly.Step("first"), brief.Step("second"))
	w.start("app", "spec: {}")
	// The second step's TTL keeps making passes, each of which reaches it.
	passes := func(n int) { brief.AwaitCalls("app", brief.Calls()["app"]+n) }
	w.awaitFunctionMetric(costly, cacheMetric+"hits_total")

	calls := costly.Calls()["app"]
	w.RestartCore(flags...)
	passes(2)
	w.Must(same("calls after a restart", costly.Calls()["app"], calls))

	// This core has never run the step, yet must know what it requires.
	w.ConfigMaps().Patch("setting", "data: {value: new}")
	w.widgets.Await("app-w", value("new"))
	passes(2)

	calls = costly.Calls()["app"]
	w.FunctionRevisions().Patch(costly.Name, "spec: {image: registry.invalid/test/function:v2}")
	costly.AwaitCalls("app", calls+1)
	passes(1)

	files, err := filepath.Glob(filepath.Join(dir, costly.Name, "*"))
	w.Must(err)
	w.Must(same("files for one step of one XR", len(files), 1))
	for path, mode := range map[string]fs.FileMode{files[0]: 0o600, filepath.Dir(files[0]): 0o700} {
		info, err := os.Stat(path)
		w.Must(err)
		w.Must(same("the mode of "+path, info.Mode().Perm(), mode))
	}

	calls = costly.Calls()["app"]
	w.Must(os.Truncate(files[0], 100))
	costly.AwaitCalls("app", calls+1)
	w.awaitLog(files[0] + ": the file is corrupt")
	w.awaitFunctionMetric(costly, cacheMetric+"errors_total")

	// With a file in the directory's place, every write fails, as on a full disk.
	w.Eventually(func() error {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
		return os.WriteFile(dir, nil, 0o600)
	})
	w.ConfigMaps().Patch("setting", "data: {value: newer}")
	w.widgets.Await("app-w", value("newer"))
	w.awaitLog("Cannot cache a response")
	w.xrs.Expect("app", h.Synced)
	w.NeverDamped()
}
