"""What the processes send each other, and the sockets and shared memory that carry it."""
