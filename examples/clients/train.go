// Usage: go run train.go JOB.json. Trains a job over REST. Needs $TRAIND_TOKEN.
package main

import (
	"encoding/json"
	"io"
	"log"
	"net/http"
	"os"
)

type job struct {
	ID     string  `json:"id"`
	State  string  `json:"state"`
	Reason string  `json:"reason"`
	Step   int     `json:"step"`
	Loss   float64 `json:"loss"`
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// call returns the last job of a reply, which has one on each line.
func call(method, path string, body io.Reader) (last job) {
	daemon, isSet := os.LookupEnv("TRAIND_URL")
	if !isSet {
		daemon = "http://127.0.0.1:7071"
	}
	request := must(http.NewRequest(method, daemon+"/v1/"+path, body))
	request.Header.Set("Authorization", "Bearer "+os.Getenv("TRAIND_TOKEN"))
	response := must(http.DefaultClient.Do(request))
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		log.Fatalf("%s", must(io.ReadAll(response.Body)))
	}
	for lines := json.NewDecoder(response.Body); lines.More(); {
		must(0, lines.Decode(&last))
	}
	return last
}

func main() {
	submitted := call("POST", "jobs", must(os.Open(os.Args[1])))
	ended := call("GET", "jobs/"+submitted.ID+":watch", nil)
	if ended.State != "JOB_STATE_SUCCEEDED" {
		log.Fatalf("job %s is %s: %s", ended.ID, ended.State, ended.Reason)
	}
	must(0, json.NewEncoder(os.Stdout).Encode(ended))
}
