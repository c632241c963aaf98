package render

import (
	"bytes"
	bigendian "encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync"

	h "github.com/stillplane/stillplane/test/harness"
)

// A daemon speaks as much of Docker's Engine API as render uses. Its containers
// are a function in this process, or the binary if they are attached to.
type daemon struct {
	*project
	function function
	// before, if set, is called with the last word of each request's path.
	before func(verb string)

	mu         sync.Mutex
	images     []string
	containers []*container
	log        []string
	auth       string
}

type container struct {
	id, name string
	config   h.Object
	address  string
	stop     func()
	exited   chan struct{}
	code     int
	removed  bool
}

var apiVersion = regexp.MustCompile(`^/v[0-9.]+`)

func (p *project) daemon(f function, images ...string) *daemon {
	d := &daemon{project: p, function: f, images: images}
	mux := http.NewServeMux()
	mux.HandleFunc("/_ping", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Api-Version", "1.47") })
	mux.HandleFunc("POST /images/create", d.pull)
	mux.HandleFunc("POST /containers/create", d.create)
	mux.HandleFunc("/containers/{id}", d.act)
	mux.HandleFunc("/containers/{id}/{verb}", d.act)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.URL.Path = apiVersion.ReplaceAllString(r.URL.Path, "")
		if d.before != nil {
			d.before(r.URL.Path[strings.LastIndex(r.URL.Path, "/")+1:])
		}
		w.Header().Set("Content-Type", "application/json")
		mux.ServeHTTP(w, r)
	}))
	p.Cleanup(server.Close)
	p.env = append(p.env, "DOCKER_HOST=tcp://"+server.Listener.Addr().String())
	return d
}

func reply(w http.ResponseWriter, code int, format string, args ...any) {
	w.WriteHeader(code)
	_, _ = fmt.Fprintln(w, h.JSON(parse(format, args...)))
}

// took returns the changes that were asked for since it was last called.
func (d *daemon) took() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	log := strings.Join(d.log, " ")
	d.log = nil
	return log
}

func (d *daemon) container(i int) *container {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.containers[i]
}

func (d *daemon) pull(w http.ResponseWriter, r *http.Request) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.log, d.auth = append(d.log, "pull"), r.Header.Get("X-Registry-Auth")
	reply(w, http.StatusOK, "{status: Downloading, id: layer, progressDetail: {current: 1, total: 2}}")
	if image := r.FormValue("fromImage") + ":" + r.FormValue("tag"); strings.Contains(image, "missing") {
		_, _ = io.WriteString(w, `{"errorDetail": {"message": "manifest unknown"}}`)
	} else {
		d.images = append(d.images, image)
	}
}

func (d *daemon) create(w http.ResponseWriter, r *http.Request) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c := &container{id: fmt.Sprint("id", len(d.containers)), name: r.URL.Query().Get("name"), exited: make(chan struct{})}
	if err := json.NewDecoder(r.Body).Decode(&c.config); err != nil {
		d.Error(err)
	}
	if !slices.Contains(d.images, c.config.Str("Image")) {
		reply(w, http.StatusNotFound, "message: No such image")
		return
	}
	d.log, d.containers = append(d.log, "create"), append(d.containers, c)
	reply(w, http.StatusCreated, "Id: %s", c.id)
}

// end is called with the lock held.
func (c *container) end(code int) {
	if c.stop != nil {
		go c.stop()
		c.stop, c.code = nil, code
		close(c.exited)
	}
}

func (d *daemon) act(w http.ResponseWriter, r *http.Request) {
	d.mu.Lock()
	defer d.mu.Unlock()
	id := r.PathValue("id")
	i := slices.IndexFunc(d.containers, func(c *container) bool { return !c.removed && (c.id == id || c.name == id) })
	if i < 0 {
		reply(w, http.StatusNotFound, "message: No such container")
		return
	}
	switch c := d.containers[i]; r.Method + " " + r.PathValue("verb") {
	case "POST start":
		if d.log = append(d.log, "start"); c.stop == nil && c.config.Get("OpenStdin") != true {
			c.address, c.stop = serve(d.TB, d.function)
			c.exited = make(chan struct{})
		}
	case "GET json":
		host, port, _ := net.SplitHostPort(c.address)
		reply(w, http.StatusOK, `{Id: %s, Name: /%s, State: {Running: %t}, NetworkSettings: {Ports: {9443/tcp: [{HostIp: %q, HostPort: %q}]}}}`, c.id, c.name, c.stop != nil, host, port)
	case "POST wait":
		w.(http.Flusher).Flush()
		exited := c.exited
		d.mu.Unlock()
		select {
		case <-exited:
		case <-r.Context().Done():
		}
		d.mu.Lock()
		_, _ = fmt.Fprintf(w, `{"StatusCode": %d}`, c.code)
	case "GET logs":
		_, _ = w.Write(frame(2, []byte("last words")))
	case "POST attach":
		c.stop = func() {}
		d.attach(w, c)
	case "POST stop":
		d.log = append(d.log, "stop")
		c.end(0)
	case "DELETE ":
		if c.stop != nil && r.FormValue("force") != "1" {
			reply(w, http.StatusConflict, "message: The container is running")
			return
		}
		d.log, c.removed = append(d.log, "remove"), true
		c.end(137)
	default:
		d.Errorf("unexpected request: %s %s", r.Method, r.URL)
	}
}

func frame(stream byte, data []byte) []byte {
	return append(bigendian.BigEndian.AppendUint32([]byte{stream, 0, 0, 0}, uint32(len(data))), data...)
}

func (d *daemon) attach(w http.ResponseWriter, c *container) {
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		d.Error(err)
		return
	}
	_, _ = io.WriteString(conn, "HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
	go func() {
		input, _ := io.ReadAll(buffered)
		in := d.run(c.config.Str("Cmd[0]") + " " + c.config.Str("Cmd[1]"))
		in.cmd.Stdin = bytes.NewReader(input)
		_ = in.cmd.Run() // Its exit code is passed on.
		_, _ = conn.Write(append(frame(1, in.stdout.Bytes()), frame(2, in.stderr.Bytes())...))
		_ = conn.Close()
		d.mu.Lock()
		defer d.mu.Unlock()
		c.end(in.cmd.ProcessState.ExitCode())
	}()
}
