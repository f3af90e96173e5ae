// Apache Kafka's Java client, as a client of `bench_felt.py`, which describes the arguments and the output.

import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

public class JavaClient {
    public static void main(String[] args) throws InterruptedException {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", args[0]));
        for (String pair : List.of(args).subList(3, args.length)) {
            settings.put(pair.split("=", 2)[0], pair.split("=", 2)[1]);
        }
        System.out.println("started");
        new Thread(() -> read(new HashMap<>(settings), args[1], args[2])).start();
        write(settings, args[1]);
    }

    static void write(Map<String, Object> settings, String topic) throws InterruptedException {
        var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        while (true) {
            producer.send(new ProducerRecord<>(topic, 0, null, "x"), (written, error) -> {
                if (error == null) {
                    System.out.println("acked");
                }
            });
            Thread.sleep(10);
        }
    }

    static void read(Map<String, Object> settings, String topic, String mode) {
        boolean inGroup = mode.equals("group");
        settings.put("auto.offset.reset", "earliest");
        if (inGroup) {
            settings.put("group.id", topic);
        }
        var source = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
        if (inGroup) {
            source.subscribe(List.of(topic));
        } else {
            source.assign(IntStream.range(0, Integer.parseInt(mode)).mapToObj(n -> new TopicPartition(topic, n)).toList());
        }
        while (true) {
            if (source.poll(Duration.ofSeconds(1)).isEmpty()) {
                continue;
            }
            System.out.println("read");
            if (inGroup) {
                try {
                    source.commitSync();
                    System.out.println("committed");
                } catch (KafkaException error) {
                    System.err.println(error);
                }
            }
        }
    }
}
