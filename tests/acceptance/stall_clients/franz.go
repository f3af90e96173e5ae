// franz-go, as a client of `bench_felt.py`, which describes the arguments and the output.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

func main() {
	topic, inGroup := os.Args[2], os.Args[3] == "group"
	options := []kgo.Opt{kgo.SeedBrokers(strings.Split(os.Args[1], ",")...), kgo.RecordPartitioner(kgo.ManualPartitioner())}
	durations := map[string]func(time.Duration) kgo.Opt{
		"MetadataMinAge":         kgo.MetadataMinAge,
		"RequestTimeoutOverhead": kgo.RequestTimeoutOverhead,
		"ProduceRequestTimeout":  func(it time.Duration) kgo.Opt { return kgo.ProduceRequestTimeout(it) },
		"FetchMaxWait":           func(it time.Duration) kgo.Opt { return kgo.FetchMaxWait(it) },
		"RetryBackoffFn":         func(it time.Duration) kgo.Opt { return kgo.RetryBackoffFn(func(int) time.Duration { return it }) },
	}
	for _, pair := range os.Args[4:] {
		if name, value, _ := strings.Cut(pair, "="); name == "debug" {
			now := func() string { return time.Now().Format("15:04:05.000 ") }
			options = append(options, kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelDebug, now)))
		} else {
			options = append(options, durations[name](must(time.ParseDuration(value))))
		}
	}
	fmt.Println("started")
	go write(must(kgo.NewClient(options...)), topic)
	options = append(options, kgo.ConsumeTopics(topic))
	if inGroup {
		options = append(options, kgo.ConsumerGroup(topic))
	}
	read(must(kgo.NewClient(options...)), inGroup)
}

func write(producer *kgo.Client, topic string) {
	for range time.Tick(10 * time.Millisecond) {
		producer.Produce(context.Background(), &kgo.Record{Topic: topic, Value: []byte("x")}, func(_ *kgo.Record, err error) {
			if err == nil {
				fmt.Println("acked")
			}
		})
	}
}

func read(source *kgo.Client, inGroup bool) {
	for {
		records := source.PollFetches(context.Background()).Records()
		if len(records) == 0 {
			continue
		}
		fmt.Println("read")
		if inGroup && source.CommitRecords(context.Background(), records...) == nil {
			fmt.Println("committed")
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
