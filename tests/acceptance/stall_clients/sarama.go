// Sarama, as a client of `bench_felt.py`, which describes the arguments and the output.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"
)

func main() {
	bootstrap, topic := strings.Split(os.Args[1], ","), os.Args[2]
	config := sarama.NewConfig()
	config.Producer.RequiredAcks = sarama.WaitForAll
	config.Producer.Partitioner = sarama.NewManualPartitioner
	config.Producer.Return.Successes = true
	config.Producer.Return.Errors = false
	config.Consumer.Return.Errors = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	durations := map[string]*time.Duration{
		"Net.ReadTimeout":        &config.Net.ReadTimeout,
		"Consumer.Retry.Backoff": &config.Consumer.Retry.Backoff,
	}
	for _, pair := range os.Args[4:] {
		if name, value, _ := strings.Cut(pair, "="); name == "debug" {
			sarama.Logger = log.New(os.Stderr, "", log.Lmicroseconds)
		} else {
			*durations[name] = must(time.ParseDuration(value))
		}
	}
	fmt.Println("started")
	go func() { write(must(sarama.NewAsyncProducer(bootstrap, config)), topic) }()
	if os.Args[3] == "group" {
		group := must(sarama.NewConsumerGroup(bootstrap, topic, config))
		for {
			if err := group.Consume(context.Background(), []string{topic}, member{group}); err != nil {
				log.Println(err)
			}
		}
	}
	config.Consumer.Return.Errors = false
	source := must(sarama.NewConsumer(bootstrap, config))
	for idle := range must(strconv.Atoi(os.Args[3])) - 1 {
		must(source.ConsumePartition(topic, int32(idle+1), sarama.OffsetOldest))
	}
	for range must(source.ConsumePartition(topic, 0, sarama.OffsetOldest)).Messages() {
		fmt.Println("read")
	}
}

func write(producer sarama.AsyncProducer, topic string) {
	go func() {
		for range producer.Successes() {
			fmt.Println("acked")
		}
	}()
	for range time.Tick(10 * time.Millisecond) {
		producer.Input() <- &sarama.ProducerMessage{Topic: topic, Value: sarama.StringEncoder("x")}
	}
}

type member struct{ group sarama.ConsumerGroup }

func (member) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (member) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (it member) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		fmt.Println("read")
		session.MarkMessage(message, "")
		session.Commit()
		// Commit returns nothing, and its errors reach the group's channel a moment later.
		select {
		case err := <-it.group.Errors():
			log.Println(err)
		case <-time.After(2 * time.Millisecond):
			fmt.Println("committed")
		}
	}
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
