// Probe is a function that reports, in the XR's status, what it can see.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	fnv1 "github.com/crossplane/function-sdk-go/proto/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/structpb"
)

type probe struct {
	fnv1.UnimplementedFunctionRunnerServiceServer
}

func (probe) RunFunction(context.Context, *fnv1.RunFunctionRequest) (*fnv1.RunFunctionResponse, error) {
	switch os.Getenv("MODE") {
	case "crash":
		log.Fatal("crashed in a call")
	case "hang":
		time.Sleep(time.Hour)
	}
	_, readErr := os.ReadFile(os.Getenv("FILE"))
	_, dialErr := net.Dial("tcp", os.Getenv("DIAL"))
	processes, _ := filepath.Glob("/proc/[0-9]*")
	status, _ := os.ReadFile("/proc/self/status")
	dir, _ := os.Getwd()
	seen, err := structpb.NewStruct(map[string]any{"status": map[string]any{
		"env": strings.Join(os.Environ(), " "), "dir": dir, "processes": len(processes),
		"readsFile": readErr == nil, "dials": dialErr == nil,
		"writesRoot": os.WriteFile("/written", nil, 0o600) == nil,
		"writesTemp": os.WriteFile("/tmp/written", nil, 0o600) == nil,
		"privileged": len(status) > 0 && !strings.Contains(string(status), "CapPrm:\t0000000000000000"),
	}})
	return &fnv1.RunFunctionResponse{Desired: &fnv1.State{Composite: &fnv1.Resource{Resource: seen}}}, err
}

func main() {
	insecure := flag.Bool("insecure", false, "Serve without TLS, which is the only way.")
	address := flag.String("address", "127.0.0.1:9443", "Where to listen.")
	flag.Parse()
	if !*insecure || os.Getenv("MODE") == "exit" {
		fmt.Fprintln(os.Stderr, "refusing to start")
		os.Exit(7)
	}
	l, err := net.Listen("tcp", *address)
	if err != nil {
		log.Fatal(err)
	}
	s := grpc.NewServer()
	fnv1.RegisterFunctionRunnerServiceServer(s, probe{})
	log.Fatal(s.Serve(l))
}
