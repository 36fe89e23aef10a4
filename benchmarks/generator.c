/* A load generator whose requests all differ, over HTTP/1.1 and gRPC. generator.py compiles it and is its only caller.
 *
 * It sends a pool of templates round and round to a loopback port, from one thread. Each time that a template is sent,
 * its body gets a new request id, and each `$` mark in its head a new value (see `expand`). HTTP/2 goes through
 * libnghttp2, so its headers are compressed as Envoy's are: with Huffman coding and a dynamic table.
 *
 * Standard input holds a `Settings`, the schedule, and the templates. Standard output gets a `Totals`, a `Timing` for
 * each request, the last good answer to each template, and the last bad answer. Bytes travel as a length and the bytes.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <nghttp2/nghttp2.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { HTTP, GRPC, GRPC_STREAM };
enum { OK = 200, GRPC_FAILED = -1 };
enum { MAX_ID = 64, MAX_HEADERS = 32, GRPC_PREFIX = 5, WRITE_SIZE = 128 * 1024 };

typedef struct {
    int64_t port, protocol, connections;
    int64_t depth;     /* Calls in flight on each connection. */
    int64_t templates;
    int64_t requests;  /* Send no more than these... */
    double seconds;    /* ...and none after this time. Those that were sent are always waited for. */
    int64_t scheduled; /* If true, each request has a time at which it is due. Otherwise it follows an answer. */
    double body_delay; /* HTTP: seconds between a head and its body. */
} Settings;

typedef struct { double seconds, idle_seconds; int64_t requests; } Totals;
typedef struct { int64_t template, status; double due, latency; } Timing;
typedef struct { char *data; size_t size, capacity; } Buffer;

typedef struct {
    Buffer head; /* For gRPC, lines of "name: value\n". */
    Buffer body;
    struct { int64_t offset, size; } id; /* Where the body's request id is. */
    bool closes;                         /* HTTP: the head asks the server to close the connection. */
    Buffer answer;
} Template;

/* A place for one request in flight. */
typedef struct {
    struct Connection *connection;
    Template *template; /* NULL while the place is free. */
    char id[MAX_ID];
    Buffer head, answer;
    size_t sent;
    double due;
    double body_due; /* HTTP: when the body that is being held back may go, or 0. */
    int status;
    int32_t stream;
    bool had_turn, deferred; /* gRPC: see `read_call`. */
} Call;

typedef struct Connection {
    int fd;
    bool blocked; /* The socket is full. */
    bool closing; /* HTTP: the answer has come, and the server is about to close. */
    Call *calls;
    nghttp2_session *session;
    Buffer output;
    size_t written;
    int32_t stream; /* GRPC_STREAM: the one stream, the call that is half written to it, and what came back. */
    Call *writing;
    Buffer input;
} Connection;

static Settings settings;
static Template *templates;
static Connection *connections;
static Call *calls, **free_calls; /* `free_calls` is a ring, so that the connections take turns. */
static int64_t call_count, started, freed, open_streams;
static double *schedule, origin;
static Buffer timings, bad_answer;
static Totals totals;
static bool finishing;
static int epoll;

/* ---- Plumbing ---- */

static void require(bool condition, const char *complaint) {
    if (!condition) {
        fprintf(stderr, "%s\n", complaint);
        exit(1);
    }
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9 - origin;
}

/* Returns room for `size` more bytes and a terminating zero. */
static char *reserve(Buffer *buffer, size_t size) {
    if (buffer->size + size >= buffer->capacity) {
        buffer->capacity = 2 * (buffer->size + size) + 1;
        buffer->data = realloc(buffer->data, buffer->capacity);
        require(buffer->data, "the load generator is out of memory");
    }
    return buffer->data + buffer->size;
}

static void append(Buffer *buffer, const void *data, size_t size) {
    memcpy(reserve(buffer, size), data, size);
    buffer->size += size;
    buffer->data[buffer->size] = 0;
}

static void read_exactly(void *target, size_t size) {
    require(fread(target, 1, size, stdin) == size, "the load generator's input is cut short");
}

static void read_bytes(Buffer *buffer) {
    int64_t size;
    read_exactly(&size, sizeof size);
    read_exactly(reserve(buffer, size), size);
    buffer->size = size;
    buffer->data[size] = 0;
}

static void write_bytes(const Buffer *buffer) {
    int64_t size = buffer->size;
    fwrite(&size, sizeof size, 1, stdout);
    if (size) fwrite(buffer->data, 1, size, stdout);
}

/* ---- Values that never recur ---- */

static uint64_t random_state, serial;

static void random_hex(char *target, size_t size) {
    uint64_t bits = 0;
    for (size_t n = 0; n < size; n++, bits >>= 4) {
        if (n % 16 == 0) { /* SplitMix64 */
            bits = random_state += 0x9e3779b97f4a7c15;
            bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
            bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
            bits ^= bits >> 31;
        }
        target[n] = "0123456789abcdef"[bits & 15];
    }
}

/* Copies a head, and replaces $u with a UUID, $t with a trace's and a span's id, $a with an IPv4 address, and $d with
 * a gRPC timeout of 60 to 77 s. The last two count through 2^24 values in a scattered order. */
static void expand(Buffer *head, const char *text) {
    unsigned scattered = (++serial * 0x9e3779) & 0xffffff;
    head->size = 0;
    for (const char *mark; (mark = strchr(text, '$')); text = mark + 2) {
        append(head, text, mark - text);
        char *value = reserve(head, 64);
        if (mark[1] == 'u') {
            random_hex(value, 36);
            value[8] = value[13] = value[18] = value[23] = '-';
            head->size += 36;
        } else if (mark[1] == 't') {
            random_hex(value, 49);
            value[32] = '-';
            head->size += 49;
        } else if (mark[1] == 'a') {
            head->size += sprintf(value, "10.%u.%u.%u", scattered >> 16, scattered >> 8 & 255, scattered & 255);
        } else {
            require(mark[1] == 'd', "a head has an unknown $ mark");
            head->size += sprintf(value, "%uu", 60000000 + scattered);
        }
    }
    append(head, text, strlen(text));
}

/* ---- Calls and sockets ---- */

static void release(Call *call) {
    call->template = NULL;
    free_calls[freed++ % call_count] = call;
}

static void record(Call *call) {
    totals.seconds = now();
    totals.requests++;
    Timing timing = {call->template - templates, call->status, call->due, totals.seconds - call->due};
    append(&timings, &timing, sizeof timing);
    Buffer *kept = call->status == OK ? &call->template->answer : &bad_answer;
    kept->size = 0;
    append(kept, call->answer.data, call->answer.size);
}

static void watch(Connection *connection, int operation) {
    struct epoll_event event = {EPOLLIN | (connection->blocked ? EPOLLOUT : 0), {.ptr = connection}};
    require(epoll_ctl(epoll, operation, connection->fd, &event) == 0, "cannot watch a socket");
}

static void set_blocked(Connection *connection, bool blocked) {
    if (connection->blocked != blocked) {
        connection->blocked = blocked;
        watch(connection, EPOLL_CTL_MOD);
    }
}

static void open_socket(Connection *connection) {
    struct sockaddr_in address = {AF_INET, htons(settings.port), {htonl(INADDR_LOOPBACK)}, {0}};
    int on = 1;
    connection->fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(connection->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    require(connect(connection->fd, (struct sockaddr *)&address, sizeof address) == 0, "cannot connect to the server");
    fcntl(connection->fd, F_SETFL, O_NONBLOCK);
    connection->blocked = connection->closing = false;
    watch(connection, EPOLL_CTL_ADD);
}

/* Returns how many bytes the socket took. */
static size_t write_pieces(Connection *connection, struct iovec *pieces, int count) {
    ssize_t written = writev(connection->fd, pieces, count);
    require(written >= 0 || errno == EAGAIN, "the server closed a connection while a request was being sent");
    return written < 0 ? 0 : written;
}

/* ---- HTTP/1.1 ---- */

static void http_write(Connection *connection) {
    Call *call = connection->calls;
    Template *template = call->template;
    size_t after_id = template->id.offset + template->id.size;
    struct iovec pieces[] = {
        {call->head.data, call->head.size},
        {template->body.data, template->id.offset},
        {call->id, template->id.size},
        {template->body.data + after_id, template->body.size - after_id},
    };
    int count = call->body_due ? 1 : 4;
    size_t skip = call->sent, left = 0;
    for (int n = 0; n < count; n++) {
        size_t done = smaller(skip, pieces[n].iov_len);
        pieces[n] = (struct iovec){(char *)pieces[n].iov_base + done, pieces[n].iov_len - done};
        skip -= done;
        left += pieces[n].iov_len;
    }
    size_t written = write_pieces(connection, pieces, count);
    call->sent += written;
    set_blocked(connection, written < left);
}

static void http_start(Call *call) {
    if (call->connection->fd < 0) open_socket(call->connection);
    expand(&call->head, call->template->head.data);
    call->body_due = settings.body_delay ? now() + settings.body_delay : 0;
    http_write(call->connection);
}

static void http_received(Connection *connection, const char *data, size_t size) {
    Call *call = connection->calls;
    if (size == 0) {
        require(connection->closing || !call->template, "the server closed a connection without an answer");
        close(connection->fd);
        connection->fd = -1;
        if (connection->closing) release(call);
        return;
    }
    require(call->template && !connection->closing, "the server sent an answer that nobody had asked for");
    append(&call->answer, data, size);
    char *head = call->answer.data, *end = strstr(head, "\r\n\r\n");
    if (!end) return;
    *end = 0; /* Search the head alone. */
    char *length = strcasestr(head, "\ncontent-length:");
    bool closes = call->template->closes || strcasestr(head, "\nconnection: close");
    *end = '\r';
    require(length, "the server's answer has no Content-Length");
    if (call->answer.size < (size_t)(end + 4 - head) + atol(length + strlen("\ncontent-length:"))) return;
    require(call->sent == call->head.size + call->template->body.size, head); /* Refused before it was all sent. */
    call->status = atoi(head + strlen("HTTP/1.1 "));
    record(call);
    /* The side that closes first keeps the port for a minute, and the client would run out of them. */
    connection->closing = closes;
    if (!closes) release(call);
}

/* Sends the bodies whose time has come. Returns whether others still wait. */
static bool send_delayed_bodies(void) {
    bool waiting = false;
    double time = now();
    for (Call *call = calls; call < calls + call_count; call++) {
        if (call->body_due > time) {
            waiting = true;
        } else if (call->body_due) {
            call->body_due = 0;
            http_write(call->connection);
        }
    }
    return waiting;
}

/* ---- gRPC ---- */

/* Copies the next part of a call's body, with the call's own id in it. */
static size_t copy_body(Call *call, uint8_t *target, size_t room) {
    Template *template = call->template;
    size_t size = smaller(room, template->body.size - call->sent);
    memcpy(target, template->body.data + call->sent, size);
    for (int64_t n = 0; n < template->id.size; n++) {
        int64_t place = template->id.offset + n - (int64_t)call->sent;
        if (place >= 0 && place < (int64_t)size) target[place] = call->id[n];
    }
    call->sent += size;
    return size;
}

/* After each frame a call steps back until the others on its connection have sent one too. Some releases of
 * libnghttp2 interleave large bodies by themselves, and some do not. */
static ssize_t read_call(nghttp2_session *session, int32_t stream, uint8_t *target, size_t room, uint32_t *flags,
                         nghttp2_data_source *source, void *connection) {
    Call *call = source->ptr;
    if (call->had_turn) {
        call->deferred = true;
        return NGHTTP2_ERR_DEFERRED;
    }
    call->had_turn = settings.depth > 1;
    size_t size = copy_body(call, target, room);
    if (call->sent == call->template->body.size) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return size;
}

static bool resume_calls(Connection *connection) {
    bool resumed = false;
    for (Call *call = connection->calls; call < connection->calls + settings.depth; call++) {
        if (call->deferred) {
            call->deferred = call->had_turn = false;
            nghttp2_session_resume_data(connection->session, call->stream);
            resumed = true;
        }
    }
    return resumed;
}

/* Gives a connection's one stream the messages of its calls, each in frames of its own. */
static ssize_t read_stream(nghttp2_session *session, int32_t stream, uint8_t *target, size_t room, uint32_t *flags,
                           nghttp2_data_source *source, void *user) {
    Connection *connection = user;
    for (Call *call = connection->calls; !connection->writing && call < connection->calls + settings.depth; call++) {
        if (call->template && !call->sent) connection->writing = call;
    }
    Call *call = connection->writing;
    if (call) {
        size_t size = copy_body(call, target, room);
        if (call->sent == call->template->body.size) connection->writing = NULL;
        return size;
    }
    if (!finishing) return NGHTTP2_ERR_DEFERRED;
    *flags |= NGHTTP2_DATA_FLAG_EOF;
    return 0;
}

static int32_t submit(Call *call, nghttp2_data_source_read_callback read) {
    nghttp2_nv headers[MAX_HEADERS];
    size_t count = 0;
    expand(&call->head, call->template->head.data);
    for (char *line = call->head.data; *line;) {
        char *value = strchr(line, ' ') + 1, *end = strchr(value, '\n');
        require(count < MAX_HEADERS, "a head has too many lines");
        headers[count++] = (nghttp2_nv){(uint8_t *)line, (uint8_t *)value, value - 2 - line, end - value, 0};
        line = end + 1;
    }
    nghttp2_data_provider body = {{.ptr = call}, read};
    int32_t stream = nghttp2_submit_request(call->connection->session, NULL, headers, count, &body, call);
    require(stream > 0, "the server takes no more calls on a connection");
    return stream;
}

static void grpc_start(Call *call) {
    Connection *connection = call->connection;
    call->had_turn = call->deferred = false;
    if (settings.protocol == GRPC) {
        call->stream = submit(call, read_call);
    } else if (connection->stream) {
        nghttp2_session_resume_data(connection->session, connection->stream);
    } else {
        connection->stream = submit(call, read_stream);
        open_streams++;
    }
}

static void grpc_write(Connection *connection) {
    Buffer *output = &connection->output;
    while (true) {
        while (output->size < WRITE_SIZE) {
            const uint8_t *frame;
            ssize_t size = nghttp2_session_mem_send(connection->session, &frame);
            require(size >= 0, nghttp2_strerror(size));
            if (size > 0) append(output, frame, size);
            else if (!resume_calls(connection)) break;
        }
        if (output->size == 0) break;
        struct iovec rest = {output->data + connection->written, output->size - connection->written};
        connection->written += write_pieces(connection, &rest, 1);
        if (connection->written < output->size) break;
        connection->written = output->size = 0;
    }
    set_blocked(connection, output->size > 0);
}

/* A stream's answers can come in any order, so each is matched to its call by the id in it. */
static void stream_answered(Connection *connection, const char *message, size_t size) {
    for (Call *call = connection->calls; call < connection->calls + settings.depth; call++) {
        if (call->template && memmem(message, size, call->id, call->template->id.size)) {
            const char error_message = 0x0a; /* Field 1 of a ModelStreamInferResponse. */
            call->status = message[GRPC_PREFIX] == error_message ? GRPC_FAILED : OK;
            append(&call->answer, message, size);
            record(call);
            release(call);
            return;
        }
    }
    fwrite(message + GRPC_PREFIX, 1, size - GRPC_PREFIX, stderr);
    require(false, "\nthat answer on a stream has no request's id");
}

static int on_data(nghttp2_session *session, uint8_t flags, int32_t stream, const uint8_t *data, size_t size,
                   void *user) {
    if (settings.protocol == GRPC) {
        Call *call = nghttp2_session_get_stream_user_data(session, stream);
        append(&call->answer, data, size);
        return 0;
    }
    Connection *connection = user;
    Buffer *input = &connection->input;
    append(input, data, size);
    size_t used = 0;
    while (input->size - used >= GRPC_PREFIX) {
        uint32_t length;
        memcpy(&length, input->data + used + 1, sizeof length);
        size_t whole = GRPC_PREFIX + ntohl(length);
        if (input->size - used < whole) break;
        stream_answered(connection, input->data + used, whole);
        used += whole;
    }
    input->size -= used;
    memmove(input->data, input->data + used, input->size);
    return 0;
}

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *connection) {
    Call *call = nghttp2_session_get_stream_user_data(session, frame->hd.stream_id);
    if (strcmp((char *)name, "grpc-status") == 0 && strcmp((char *)value, "0") == 0) call->status = OK;
    if (strcmp((char *)name, "grpc-message") == 0 && value_size) append(&call->answer, value, value_size);
    return 0;
}

static int on_stream_close(nghttp2_session *session, int32_t stream, uint32_t error, void *connection) {
    Call *call = nghttp2_session_get_stream_user_data(session, stream);
    if (settings.protocol == GRPC) {
        record(call);
        release(call);
    } else {
        if (!finishing) fprintf(stderr, "%s\n", call->answer.data);
        require(finishing, "the server ended a stream");
        open_streams--;
    }
    return 0;
}

static void grpc_open(Connection *connection) {
    nghttp2_session_callbacks *callbacks;
    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    nghttp2_session_client_new(&connection->session, callbacks, connection);
    nghttp2_session_callbacks_del(callbacks);
    int32_t window = 256 << 20; /* So that flow control never holds an answer back. */
    nghttp2_settings_entry entries[] = {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0}, {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, window}};
    nghttp2_submit_settings(connection->session, NGHTTP2_FLAG_NONE, entries, 2);
    nghttp2_session_set_local_window_size(connection->session, NGHTTP2_FLAG_NONE, 0, window);
    grpc_write(connection);
}

static void grpc_received(Connection *connection, const char *data, size_t size) {
    require(size, "the server closed a gRPC connection");
    ssize_t used = nghttp2_session_mem_recv(connection->session, (const uint8_t *)data, size);
    require(used >= 0, nghttp2_strerror(used));
}

/* ---- The loop ---- */

static bool running;

static bool more_to_send(void) { return running && started < settings.requests && now() < settings.seconds; }

/* Starts each request that is due and has a free place. A scheduled one's latency counts from when it was due. */
static void start_calls(void) {
    int64_t first = started;
    while (started < freed && more_to_send() && (!schedule || schedule[started] <= now())) {
        Call *call = free_calls[started % call_count];
        call->template = &templates[started % settings.templates];
        call->due = schedule ? schedule[started] : now();
        call->status = GRPC_FAILED;
        call->sent = call->answer.size = 0;
        append(&call->answer, "", 0);
        random_hex(call->id, call->template->id.size);
        started++;
        if (settings.protocol == HTTP) http_start(call);
        else grpc_start(call);
    }
    for (int64_t n = first; settings.protocol != HTTP && n < started; n++) {
        grpc_write(free_calls[n % call_count]->connection);
    }
}

static void handle_events(int timeout_ms) {
    static char data[256 * 1024];
    struct epoll_event events[256];
    double before = now();
    int count = epoll_wait(epoll, events, 256, timeout_ms);
    totals.idle_seconds += now() - before;
    for (int n = 0; n < count; n++) {
        Connection *connection = events[n].data.ptr;
        if (events[n].events != EPOLLOUT) {
            ssize_t size = read(connection->fd, data, sizeof data);
            if (size < 0) size = 0; /* A reset is a way to close. */
            if (settings.protocol == HTTP) http_received(connection, data, size);
            else grpc_received(connection, data, size);
        }
        start_calls();
        if (settings.protocol != HTTP) grpc_write(connection);
        else if (connection->blocked && events[n].events & EPOLLOUT) http_write(connection);
    }
}

/* epoll sleeps in whole milliseconds, so the loop spins through anything shorter. */
static int timeout_ms(void) {
    if (settings.body_delay && send_delayed_bodies()) return 0;
    if (!schedule || started == freed || !more_to_send()) return 1000;
    double wait = schedule[started] - now();
    return wait > 0 ? wait * 1000 : 0;
}

static void read_input(void) {
    read_exactly(&settings, sizeof settings);
    if (settings.scheduled) {
        schedule = calloc(settings.requests, sizeof *schedule);
        read_exactly(schedule, settings.requests * sizeof *schedule);
    }
    templates = calloc(settings.templates, sizeof *templates);
    for (Template *template = templates; template < templates + settings.templates; template++) {
        read_bytes(&template->head);
        read_bytes(&template->body);
        read_exactly(&template->id, sizeof template->id);
        require(template->id.size <= MAX_ID, "a request's id is too long");
        template->closes = strcasestr(template->head.data, "\nconnection: close");
    }
}

static void connect_all(void) {
    epoll = epoll_create1(0);
    call_count = settings.connections * settings.depth;
    connections = calloc(settings.connections, sizeof *connections);
    calls = calloc(call_count, sizeof *calls);
    free_calls = calloc(call_count, sizeof *free_calls);
    for (int64_t n = 0; n < call_count; n++) {
        calls[n].connection = &connections[n / settings.depth];
        release(&calls[n]);
    }
    for (int64_t n = 0; n < settings.connections; n++) {
        connections[n].calls = &calls[n * settings.depth];
        open_socket(&connections[n]);
        if (settings.protocol != HTTP) grpc_open(&connections[n]);
    }
    /* Give the server time to accept them and to send its HTTP/2 settings, which is not part of the measurement. */
    for (double end = now() + 0.005 + 0.0002 * settings.connections; now() < end;) handle_events(1);
}

/* Ends each stream as a client would, so that the server has no cancellation to deal with during the next run. */
static void end_streams(void) {
    finishing = true;
    for (Connection *connection = connections; connection < connections + settings.connections; connection++) {
        if (connection->stream) {
            nghttp2_session_resume_data(connection->session, connection->stream);
            grpc_write(connection);
        }
    }
    while (open_streams) handle_events(1000);
}

int main(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGPIPE, SIG_IGN);
    require(getrandom(&random_state, sizeof random_state, 0) > 0, "no random numbers");
    serial = random_state;
    read_input();
    connect_all();

    origin = now();
    totals.idle_seconds = 0;
    running = true;
    start_calls();
    while (totals.requests < started || more_to_send()) {
        handle_events(timeout_ms());
        start_calls();
    }
    fwrite(&totals, sizeof totals, 1, stdout);
    end_streams();

    write_bytes(&timings);
    for (int64_t n = 0; n < settings.templates; n++) write_bytes(&templates[n].answer);
    write_bytes(&bad_answer);
    return 0;
}
