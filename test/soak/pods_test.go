package soak

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	h "github.com/stillplane/stillplane/test/harness"
)

// podStart is how long a Deployment takes to become available.
const podStart = 500 * time.Millisecond

type ailment int32

const (
	healthy ailment = iota
	failing
	fatal
	hanging
	crashed
)

// pods stands in for a kubelet and a cluster's network. As core's HTTP proxy, it
// connects the function's Service to the version that its Deployment runs, and
// refuses every other host.
type pods struct {
	*httptest.Server
	t       *testing.T
	world   atomic.Pointer[world]
	byImage map[string]*h.Function
	ailment atomic.Int32

	routing sync.Mutex
	route   h.Object

	mu          sync.Mutex
	connections []net.Conn
}

func newPods(t *testing.T) *pods {
	p := &pods{t: t, byImage: map[string]*h.Function{}}
	p.Server = httptest.NewServer(p)
	t.Cleanup(p.Close)
	return p
}

func (p *pods) start(w *world) {
	for version := 1; version <= versions; version++ {
		p.byImage[w.image(function, version)] = w.NewFunction(function, func(c *h.Call) { w.compose(c, version) })
	}
	p.world.Store(w)
	w.operate(w.deployments(), func(d h.Object) (_, status string) {
		if generation := d.Int("metadata.generation"); d.Int("status.observedGeneration") != generation {
			time.Sleep(podStart)
			status = fmt.Sprintf("status: {observedGeneration: %d, conditions: [{type: Available, status: 'True'}]}", generation)
		}
		return "", status
	})
}

func (p *pods) set(a ailment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ailment.Store(int32(a)); a == crashed {
		for _, c := range p.connections {
			_ = c.Close() // Core may have closed it already.
		}
		p.connections = nil
	}
}

func (p *pods) has(a ailment) bool { return ailment(p.ailment.Load()) == a }

func (p *pods) ServeHTTP(rsp http.ResponseWriter, req *http.Request) {
	if req.Host != function+"."+h.SystemNamespace+":9443" {
		p.t.Errorf("core tried to reach %s", req.Host)
		rsp.WriteHeader(http.StatusForbidden)
		return
	}
	deployment := p.reachable()
	config, err := p.mounted(deployment)
	if err != nil || p.has(crashed) {
		rsp.WriteHeader(http.StatusBadGateway)
		return
	}
	conn, _, err := http.NewResponseController(rsp).Hijack()
	if err != nil {
		return
	}
	p.mu.Lock()
	p.connections = append(p.connections, conn)
	p.mu.Unlock()
	_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n") // Core dials again if this is lost.

	fn := p.byImage[deployment.Str("spec.template.spec.containers[0].image")]
	server := fn.Server(grpc.Creds(credentials.NewTLS(config)), grpc.UnaryInterceptor(p.intercept(deployment, conn)))
	_ = server.Serve(&handover{conn: conn, address: conn.LocalAddr()}) // It returns at once, and serves the connection on.
}

// reachable returns the Deployment that the Service's name leads to. That is the
// one it selects, once that is available. Until then it is still the one before,
// as it is while old pods terminate and DNS answers are cached.
func (p *pods) reachable() h.Object {
	w := p.world.Load()
	p.routing.Lock()
	defer p.routing.Unlock()
	// While either cannot be read, the route stays as it is.
	service, _ := w.system("v1", "Service").TryGet(function)
	deployment, _ := w.deployments().TryGet(service.Str("spec.selector[pkg.crossplane.io/revision]"))
	if deployment.Is(h.Cond("Available", "True")) {
		p.route = deployment
	}
	return p.route
}

// mounted returns the TLS that a Deployment's pods serve with.
func (p *pods) mounted(deployment h.Object) (*tls.Config, error) {
	secret, unread := p.world.Load().system("v1", "Secret").TryGet(deployment.Str("spec.template.spec.volumes[0].secret.secretName"))
	pair, err := tls.X509KeyPair(secretValue(secret, "tls.crt"), secretValue(secret, "tls.key"))
	config := &tls.Config{Certificates: []tls.Certificate{pair}, ClientCAs: x509.NewCertPool(), ClientAuth: tls.RequireAndVerifyClientCert}
	config.ClientCAs.AppendCertsFromPEM(secretValue(secret, "ca.crt"))
	return config, errors.Join(unread, err)
}

func secretValue(secret h.Object, key string) []byte {
	value, _ := base64.StdEncoding.DecodeString(secret.Str("data[" + key + "]")) // Empty if it is not there.
	return value
}

func (p *pods) intercept(deployment h.Object, conn net.Conn) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, run grpc.UnaryHandler) (any, error) {
		if p.reachable().UID() != deployment.UID() {
			return nil, errors.Join(errors.New("the pod is gone"), conn.Close())
		}
		// A call that hung is answered in the end, when its inputs are stale.
		for p.has(hanging) && ctx.Err() == nil {
			time.Sleep(20 * time.Millisecond)
		}
		switch {
		case p.has(failing):
			return nil, errors.New("the function is failing")
		case p.has(fatal):
			// It desires nothing, so a core that went ahead would delete everything.
			return &fnv1.RunFunctionResponse{Results: []*fnv1.Result{{Severity: fnv1.Severity_SEVERITY_FATAL, Message: "out of order"}}}, nil
		}
		return run(ctx, req)
	}
}

// A handover is a listener that has one connection to give.
type handover struct {
	conn    net.Conn
	address net.Addr
}

func (l *handover) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		err = net.ErrClosed
	}
	return conn, err
}

func (l *handover) Close() error   { return nil }
func (l *handover) Addr() net.Addr { return l.address }
