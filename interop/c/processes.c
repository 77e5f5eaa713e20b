/* A view of shared memory reaches another process over a socket, and both see the same pages. */
#define _GNU_SOURCE
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

typedef struct {
    size_t offset;
    int64_t extent, stride;
} Place;

/* Sends `place` and `*fd`, or receives them. */
static void transfer(int socket, int is_sender, Place *place, int *fd) {
    union {
        char bytes[CMSG_SPACE(sizeof *fd)];
        size_t alignment;
    } control = {{0}};
    struct iovec body = {place, sizeof *place};
    struct msghdr message = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (is_sender) {
        rights->cmsg_len = CMSG_LEN(sizeof *fd);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), fd, sizeof *fd);
        CHECK(sendmsg(socket, &message, 0) == sizeof *place);
    } else {
        CHECK(recvmsg(socket, &message, 0) == sizeof *place);
        memcpy(fd, CMSG_DATA(rights), sizeof *fd);
    }
}

static int child(int socket) {
    dlb_tensor *column, *readonly;
    Place place;
    int fd;
    transfer(socket, 0, &place, &fd);
    OK(dlb_from_shared_fd(fd, place.offset, &place.extent, &place.stride, 1, I32, 0, &column));
    OK(dlb_from_shared_fd(fd, 0, &place.extent, NULL, 1, I32, DLB_READ_ONLY, &readonly));
    CHECK(close(fd) == 0);
    CHECK_VALUES(column, 1, 4);
    OK(dlb_fill_int(column, -1, NULL));
    CHECK_VALUES(readonly, 0, -1);
    CHECK(dlb_fill_int(readonly, 1, NULL) == DLB_ERROR_NOT_WRITABLE);
    dlb_release(column);
    dlb_release(readonly);
    return 0;
}

/* Memory that is mapped twice overlaps itself, although the addresses are far apart. */
static void copies_between_two_mappings(void) {
    enum { SIDE = 300, BYTES = SIDE * SIDE * sizeof(int32_t) };
    for (int way = 0; way < 3; way++) {
        dlb_tensor *first, *second, *turned;
        size_t offset;
        int fd;
        OK(dlb_zeros_shared(SHAPE(SIDE, SIDE), I32, 0, &first));
        OK(dlb_shared_fd(first, &fd, &offset));
        OK(dlb_from_shared_fd(fd, offset, first->dl.shape, NULL, 2, I32, 0, &second));
        OK(dlb_transpose(second, &turned));
        int32_t *values = first->dl.data;
        CHECK(values != second->dl.data);
        for (int i = 0; i < SIDE * SIDE; i++) values[i] = i;

        if (way == 0) OK(dlb_copy_to_bytes(turned, values, BYTES));
        if (way == 1) OK(dlb_copy_from_bytes(turned, values, BYTES));
        if (way == 2) OK(dlb_copy_dltensor(&first->dl, &turned->dl, NULL));
        for (int i = 0; i < SIDE * SIDE; i++) CHECK(values[i] == i % SIDE * SIDE + i / SIDE);
        dlb_release(first);
        dlb_release(second);
        dlb_release(turned);
    }
}

int main(void) {
    const dlb_index second[] = {{DLB_INDEX_ELLIPSIS, 0, 0, 0}, {DLB_INDEX_AT, 1, 0, 0}};
    dlb_tensor *values, *shared, *column;
    Place place;
    int sockets[2], fd, status;
    /* The child starts before the memory exists, so it has only what is sent. */
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    pid_t pid = fork();
    CHECK(pid >= 0 && close(sockets[pid == 0]) == 0);
    if (pid == 0) return child(sockets[0]);

    values = grid();
    OK(dlb_zeros_shared(SHAPE(2, 3), I32, 0, &shared));
    OK(dlb_copy(shared, values, NULL));
    dlb_release(values);
    OK(dlb_share_memory(shared, &values));
    CHECK(values == shared);
    OK(dlb_slice(shared, second, 2, &column));
    OK(dlb_shared_fd(column, &fd, &place.offset));
    place.extent = column->dl.shape[0];
    place.stride = column->dl.strides[0];
    transfer(sockets[1], 1, &place, &fd);
    CHECK(waitpid(pid, &status, 0) == pid && status == 0);
    CHECK_VALUES(shared, 0, -1, 2, 3, -1, 5);
    dlb_release(values);
    dlb_release(shared);
    dlb_release(column);
    copies_between_two_mappings();
    return 0;
}
